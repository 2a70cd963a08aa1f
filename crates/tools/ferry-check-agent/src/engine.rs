//! The state of this process's agent, behind one lock.
//!
//! The lock is only ever taken inside a signal handler: on a stack that is never guarded, with the key open and other
//! signals blocked. So its holder cannot be interrupted by anything that would want the lock again.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use ferry_check_wire::{Call, Reply, Span, decode};

use crate::blocks::Order;
use crate::decode::{Base, Disassembler, Fault};
use crate::device::Device;
use crate::guards::Guards;
use crate::heap::Storage;
use crate::host::Host;
use crate::platform::context::Context;
use crate::platform::keys;
use crate::platform::memory::MemoryMap;
use crate::platform::thread::Thread;
use crate::reporter::Reporter;

const NO_DIVERSION: &str = "this kernel cannot divert system calls (Linux 5.11 can), so stale on host was not checked";
const OUT_OF_AREAS: &str = "a process has run out of memory areas, and was no longer checked; raise vm.max_map_count";

static ENGINE: Mutex<Option<Engine>> = Mutex::new(None);
/// Whether the process has device memory. Until then nothing is guarded.
static IN_USE: AtomicBool = AtomicBool::new(false);

pub struct Tools {
    pub guards: Guards,
    pub reporter: Reporter,
    pub disassembler: Disassembler,
    pub runtime_code: Vec<Span>,
}

pub enum Verdict {
    /// The fault will not happen again.
    Retry,
    /// The instruction is to be let through the guard.
    Step(Fault),
    /// The instruction is to use the same memory at an unguarded address, which lies so much higher.
    Redirect(Base, usize),
    /// The program cannot go on.
    Stop,
    NotOurs,
}

/// Each side is made on first use, so that a process which forks before it offloads is checked in both halves.
pub enum Side {
    Host { devices: usize, exempt: Vec<Span>, diverts: bool, host: Option<Box<Host>> },
    Device { stop: extern "C" fn(), device: Option<Box<Device>> },
}

pub struct Engine {
    pub tools: Tools,
    pub side: Side,
}

pub fn is_in_use() -> bool {
    IN_USE.load(Relaxed)
}

/// Must come before any handler is installed.
pub fn create(side: Side) {
    let map = MemoryMap::read();
    let (guards, disassembler) = (Guards::new(map.executable_stack), Disassembler::new(map.system_code));
    let tools = Tools { guards, reporter: Reporter::new(), disassembler, runtime_code: map.runtime_code };
    *ENGINE.lock().unwrap_or_else(PoisonError::into_inner) = Some(Engine { tools, side });
}

/// In the child of a fork: whether the parent has left it nothing half done and nothing shared.
pub fn can_start_afresh() -> bool {
    !is_in_use() && ENGINE.try_lock().is_ok()
}

/// For signal handlers only.
pub fn with<T>(body: impl FnOnce(&mut Engine) -> T) -> T {
    let thread = Thread::current();
    thread.in_engine.set(true);
    let mut guard = ENGINE.lock().unwrap_or_else(PoisonError::into_inner);
    let engine = guard.as_mut().expect("handlers are installed after the engine is made");
    let result = body(engine);
    if engine.tools.guards.is_out_of_areas() {
        engine.tools.reporter.limit(OUT_OF_AREAS);
    }
    engine.tools.guards.restore(thread.opened_by_engine.take());
    drop(guard);
    thread.in_engine.set(false);
    result
}

impl Engine {
    pub fn host(&mut self) -> Option<(&mut Host, &mut Tools)> {
        match &mut self.side {
            Side::Host { host: Some(host), .. } => Some((host, &mut self.tools)),
            _ => None,
        }
    }

    pub fn answer(&mut self, call: Call, storage: Storage) -> Reply {
        let tools = &mut self.tools;
        match (&mut self.side, call) {
            (Side::Host { host: Some(host), .. }, call) => return host.answer(tools, call, storage),
            (Side::Host { devices, exempt, diverts, host }, call) => {
                let host = match Host::new(*devices, exempt, *diverts) {
                    Ok(new) => host.insert(Box::new(new)),
                    Err(error) => return Reply::Refused(format!("the checker cannot make device memory: {error}")),
                };
                IN_USE.store(true, Relaxed);
                tools.reporter.checking();
                if !*diverts {
                    tools.reporter.limit(NO_DIVERSION);
                }
                return host.answer(tools, call, storage);
            }
            (Side::Device { device, .. }, Call::Apply(orders)) => {
                for order in decode::<Vec<Order>>(&orders).expect("orders come from the same build") {
                    if let Order::Attach { arena, device: number, devices } = &order {
                        *device = Some(Box::new(Device::attach(*arena, *number, *devices)));
                        IN_USE.store(true, Relaxed);
                    }
                    device.as_mut().expect("the first order attaches").apply(tools, order);
                }
            }
            (Side::Device { .. }, _) => {}
        }
        Reply::Done
    }

    /// Takes note of the calling thread. `is_diverted` says whether its system calls raise `SIGSYS`.
    pub fn adopt(&mut self, is_diverted: bool) {
        let Side::Host { exempt, diverts, host, .. } = &mut self.side else { return };
        *diverts = is_diverted;
        for span in Thread::current().exempt_memory() {
            match host {
                Some(host) => host.exempt_from_guards(&mut self.tools, span),
                None if exempt.contains(&span) => {}
                None => exempt.push(span),
            }
        }
    }

    /// Says whether the fault was the checker's business. `address` is `None` if the processor has not named one.
    pub fn fault(&mut self, context: &mut Context, address: Option<usize>) -> bool {
        let verdict = match &mut self.side {
            Side::Host { host: Some(host), .. } => host.fault(&mut self.tools, context, address),
            Side::Device { device: Some(device), .. } => device.fault(&mut self.tools, context, address),
            _ => Verdict::NotOurs,
        };
        match (verdict, &self.side) {
            (Verdict::Retry, _) => {}
            (Verdict::Step(fault), _) => self.step(context, &fault),
            (Verdict::Redirect(base, distance), _) => redirect(context, base, distance),
            (Verdict::Stop, Side::Device { stop, .. }) => stop(),
            (Verdict::Stop | Verdict::NotOurs, _) => return false,
        }
        true
    }

    fn step(&mut self, context: &mut Context, fault: &Fault) {
        let guards = &mut self.tools.guards;
        for (page, writes) in fault.pages().into_iter().filter(|_| keys::key().is_none()) {
            if writes { guards.open_window(page) } else { guards.open_window_to_read(page) }
        }
        if fault.repeat(context) {
            return guards.close_windows();
        }
        context.set_key_open(true);
        context.set_stepping(true);
    }
}

/// The end of the step restores the register.
fn redirect(context: &mut Context, base: Base, distance: usize) {
    let (thread, value) = (Thread::current(), context.general(base.number));
    context.set_general(base.number, value.wrapping_add(distance));
    if !base.is_overwritten {
        thread.saved_register.set((base.number, value));
        thread.is_redirected.set(true);
        context.set_stepping(true);
    }
}
