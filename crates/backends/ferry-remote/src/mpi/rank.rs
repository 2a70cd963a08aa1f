//! A rank's server. Its first thread only answers the control channel.

#![forbid(unsafe_code)]

use std::convert::Infallible;
use std::sync::Arc;

use ferry_device::{Device, DeviceError, Result};

use super::channel::{CONTROL, MpiChannel};
use super::world::World;
use super::{PART, host_name};
use crate::channel::Channel;
use crate::process::{self, CrashRecord, stdio};
use crate::server::{Server, Service};
use crate::wire::{self, ControlMessage, Offer, Offers, Route, malformed};

/// The `main` of a rank's server. `devices` lists those of a kind, as a [`RankBackend`](super::RankBackend) names it.
pub fn serve_rank(devices: impl Fn(&str) -> Result<Vec<Arc<dyn Device>>>) -> ! {
    let Err(error) = serve(devices);
    process::fail(&error)
}

fn serve(devices: impl Fn(&str) -> Result<Vec<Arc<dyn Device>>>) -> Result<Infallible> {
    process::set_name("ferry-rank");
    let crash_record = process::inherit_shared::<CrashRecord>().map_err(|error| DeviceError::new(error.to_string()))?;
    let world = World::start(std::env::var_os(PART).unwrap_or_default().as_ref())?;
    process::catch_faults(crash_record);
    stdio::start_capture();
    let to_program = |channel| MpiChannel::new(world, Route { rank: 0, channel });
    let (mut control, mut frame, mut servers) = (to_program(CONTROL)?, Vec::new(), Vec::new());
    control.send(format!("{}\n{}", wire::version(), host_name()).as_bytes())?;
    loop {
        control.receive(&mut frame)?;
        match wire::only(&frame)? {
            ControlMessage::List { kind } => {
                let add = |device: Arc<dyn Device>| {
                    let offer = offer(&*device, servers.len() as u32);
                    servers.push(Server::new(Service::of(device)));
                    offer
                };
                let offers: Offers =
                    devices(kind).map(|found| found.into_iter().map(add).collect()).map_err(Into::into);
                frame.clear();
                wire::append(&mut frame, &offers);
                control.send(&frame)?;
            }
            ControlMessage::Open { device, channel } => {
                let server = servers.get(device as usize).ok_or_else(|| malformed("there is no such device"))?;
                server.serve(Box::new(to_program(channel)?), crash_record.activity())?;
            }
            ControlMessage::Close => {
                world.finish();
                crash_record.note_closing();
                stdio::stop_capture();
                process::finish();
            }
        }
    }
}

fn offer(device: &dyn Device, number: u32) -> Offer {
    let info = device.info().clone();
    Offer {
        device: number,
        name: info.name,
        uid: info.uid,
        memory: info.memory,
        alignment: info.alignment,
        pack_limit: info.pack_limit,
        details: device.details().into_iter().map(|(label, value)| (label.into(), value)).collect(),
    }
}
