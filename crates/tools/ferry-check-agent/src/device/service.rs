//! Answers the probe in a device's process.

use ferry_check_wire::{Ask, DeviceCall, Reply, decode};

use super::image::Image;
use super::state::{self, Device};
use super::{hook, imports, shadow};
use crate::arena::Arena;
use crate::platform::{context, memory, unwind};
use crate::protocol::Order;

const NO_ADDRESSES: &str =
    "the checker has no room for 39 TiB of addresses; lift `ulimit -v`, and allow overcommitting";
const NO_CODE: &str = "the checker cannot instrument the device image: the system forbids generated code";
const NO_AREAS: &str = "the checker cannot map device memory; raise vm.max_map_count";

pub fn answer(call: DeviceCall) -> Reply {
    let done = match call {
        DeviceCall::Serve { ask } => {
            // SAFETY: the probe has passed the address of such a function.
            serve(unsafe { std::mem::transmute::<*const (), Ask>(memory::pointer(ask)) })
        }
        call => state::with(|device| device.answer(call)),
    };
    done.map_or_else(Reply::Refused, |()| Reply::Done)
}

fn serve(ask: Ask) -> Result<(), String> {
    shadow::reserve().then_some(()).ok_or(NO_ADDRESSES)?;
    context::prepare();
    unwind::call_stack();
    state::create(ask);
    hook::catch_faults();
    Ok(())
}

impl Device {
    fn answer(&mut self, call: DeviceCall) -> Result<(), String> {
        match call {
            DeviceCall::Serve { .. } => {}
            DeviceCall::Apply(orders) => {
                let orders: Vec<_> = decode(&orders).expect("orders come from the same build");
                orders.into_iter().try_for_each(|order| self.apply(order))?;
            }
            DeviceCall::Load(loaded) => {
                self.images.push(Image::instrument(loaded, hook::hook as *const () as usize).ok_or(NO_CODE)?);
                imports::bind(&self.images);
            }
            DeviceCall::Unload(start) => {
                let unloaded: Vec<_> = self.images.extract_if(.., |image| image.loaded.code.begin == start).collect();
                for image in unloaded {
                    let code = image.loaded.code;
                    self.indirect.retain(|_, function| !code.holds(*function));
                    image.restore();
                }
                imports::bind(&self.images);
            }
            DeviceCall::Indirect(pairs) => self.indirect.extend(pairs),
        }
        Ok(())
    }

    fn apply(&mut self, order: Order) -> Result<(), String> {
        match order {
            Order::Attach { arena } => {
                self.arena = Some(Arena::open(arena).map_err(|error| format!("cannot open device memory: {error}"))?);
            }
            Order::Map { pages, offset, is_image } => {
                self.arena.filter(|&arena| shadow::map(arena, pages, offset, is_image)).ok_or(NO_AREAS)?;
            }
            Order::Unmap { pages, is_image } => shadow::unmap(pages, is_image),
        }
        Ok(())
    }
}
