//! Rank 0's view of the others.

#![forbid(unsafe_code)]

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use ferry_device::{Backend, Device, DeviceError, DeviceInfo, Result};
use ferry_model::{Image, Vendor};

use super::channel::{CONTROL, MpiChannel};
use super::world::{self, World};
use super::{PART, TICKET, name_of};
use crate::channel::{Channel, Link};
use crate::client::{Fit, RemoteDevice, Shutdown, close_at_exit, forked};
use crate::wire::{self, ControlMessage, Offer, Offers, Route};
use crate::{Lost, unpoisoned};

pub struct Cluster {
    world: &'static World,
    process: u32,
    ranks: Vec<Rank>,
}

struct Rank {
    number: u32,
    host: String,
    control: Mutex<Control>,
}

struct Control {
    channel: MpiChannel,
    channels_opened: u32,
    /// Whether a back end has taken devices of this rank, which then serves no other kind.
    is_taken: bool,
}

impl Control {
    fn send(&mut self, message: &ControlMessage<'_>) -> Result<()> {
        let mut frame = Vec::new();
        wire::append(&mut frame, message);
        self.channel.send(&frame)
    }
}

impl Cluster {
    /// Whether this process runs under `ferry mpi`.
    pub fn is_offered() -> bool {
        std::env::var_os(TICKET).is_some()
    }

    /// Joins the job, if this process runs under `ferry mpi`. The others wait for that, and some launchers do not let
    /// them wait long, so it is not left until a device is wanted. A job that cannot work ends here, through `lost`.
    pub fn join(lost: Lost) -> Option<Result<Arc<Self>>> {
        let (ticket, part) = (std::env::var_os(TICKET)?, std::env::var_os(PART)?);
        if std::fs::remove_file(ticket).is_err() {
            let what = "another process of this job has taken the ranks' devices";
            return Some(Err(DeviceError::with_help(what, "give each offload program a `ferry mpi` of its own")));
        }
        let joined = if world::is_loaded() { Err(uses_mpi("the program")) } else { Self::greet(part.as_ref()) };
        Some(joined.map(Arc::new).inspect(|cluster| close_at_exit(Arc::clone(cluster) as _)).inspect_err(lost))
    }

    pub(super) fn greet(part: &Path) -> Result<Self> {
        let world = World::start(part)?;
        let greeted = |number| {
            let (mut channel, mut greeting) =
                (MpiChannel::new(world, Route { rank: number, channel: CONTROL })?, Vec::new());
            channel.receive(&mut greeting)?;
            let host = host_in(&String::from_utf8_lossy(&greeting), number)?;
            Ok(Rank { number, host, control: Mutex::new(Control { channel, channels_opened: 0, is_taken: false }) })
        };
        Ok(Self { world, process: std::process::id(), ranks: (1..world.size).map(greeted).collect::<Result<_>>()? })
    }

    fn control<'a>(&self, rank: &'a Rank) -> Result<std::sync::MutexGuard<'a, Control>> {
        match self.process == std::process::id() {
            true => Ok(unpoisoned(rank.control.lock())),
            false => Err(forked(&name_of(rank.number, &rank.host))),
        }
    }

    /// What each rank has of a `kind`. All look at once, since loading a driver takes a while.
    fn offers(&self, kind: &str) -> Result<Vec<Offers>> {
        let mut controls = self.ranks.iter().map(|rank| self.control(rank)).collect::<Result<Vec<_>>>()?;
        controls
            .iter_mut()
            .filter(|control| !control.is_taken)
            .try_for_each(|control| control.send(&ControlMessage::List { kind }))?;
        let mut frame = Vec::new();
        let answer = |mut control: std::sync::MutexGuard<'_, Control>| {
            if control.is_taken {
                return Ok(Ok(Vec::new()));
            }
            control.channel.receive(&mut frame)?;
            let offers: Offers = wire::only(&frame)?;
            control.is_taken = offers.as_ref().is_ok_and(|offers| !offers.is_empty());
            Ok(offers)
        };
        controls.into_iter().map(answer).collect()
    }
}

pub fn uses_mpi(program: &str) -> DeviceError {
    DeviceError::with_help(
        format!("{program} uses MPI itself, and under `ferry mpi` the other ranks do not run it"),
        "for a device of its own in each rank, use `mpirun ferry run --device-per-rank PROGRAM`",
    )
}

/// A greeting is a version and a host name, each on a line. That never changes.
fn host_in(greeting: &str, rank: u32) -> Result<String> {
    match greeting.split_once('\n') {
        Some((version, host)) if version == wire::version() => Ok(host.into()),
        Some((version, host)) => Err(DeviceError::with_help(
            format!("the versions differ: rank 0 has {}, but {} has {version}", wire::version(), name_of(rank, host)),
            "install the same ferry on every host",
        )),
        None => Err(DeviceError::with_help(format!("rank {rank} is not ferry"), "start every rank with `ferry mpi`")),
    }
}

impl Shutdown for Cluster {
    fn close(&self) {
        for rank in &self.ranks {
            // A rank that has gone has ended the job already.
            let _ = self.control(rank).and_then(|mut control| control.send(&ControlMessage::Close));
        }
        self.world.finish();
    }
}

/// The ranks' devices of one kind.
pub struct RankBackend {
    cluster: Result<Arc<Cluster>>,
    kind: &'static str,
    local: Box<dyn Backend>,
    devices: OnceLock<Result<Vec<Arc<dyn Device>>>>,
}

impl RankBackend {
    /// `local` is the back end that the ranks know as `kind`. Here it only says which images are for that kind.
    pub fn new(cluster: Result<Arc<Cluster>>, kind: &'static str, local: Box<dyn Backend>) -> Self {
        Self { cluster, kind, local, devices: OnceLock::new() }
    }

    fn find_devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let cluster = self.cluster.clone()?;
        let all = cluster.offers(self.kind)?;
        let view = |index: usize| {
            let uids = all[index].iter().flatten().map(|offer| &offer.uid);
            (&cluster.ranks[index].host, uids.collect::<Vec<_>>())
        };
        let views: Vec<_> = (0..all.len()).map(view).collect();
        let mut devices = Vec::new();
        for (index, offers) in all.iter().enumerate() {
            let alike = |views_before: &[_]| views_before.iter().filter(|&other| *other == views[index]).count();
            let offers = offers.as_deref().unwrap_or_default();
            let own = share(offers.len(), alike(&views[..index]), alike(&views));
            devices.extend(own.map(|number| device(&cluster, index, &offers[number])));
        }
        let failed = cluster.ranks.iter().zip(all).find_map(|(rank, offers)| Some((rank, offers.err()?)));
        match failed {
            Some((rank, error)) if devices.is_empty() => Err(error.naming(&name_of(rank.number, &rank.host))),
            _ => Ok(devices),
        }
    }
}

/// Which of `devices` one of the `ranks` of a host serves, when they all see the same. No rank is left without.
fn share(devices: usize, rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (rank % devices.max(1)..devices).step_by(if rank < devices { ranks } else { devices.max(1) })
}

fn device(cluster: &Arc<Cluster>, index: usize, offer: &Offer) -> Arc<dyn Device> {
    let rank = &cluster.ranks[index];
    let name = name_of(rank.number, &rank.host);
    let info = DeviceInfo {
        name: format!("{} of {name}", offer.name),
        uid: format!("rank{}-{}", rank.number, offer.uid),
        memory: offer.memory,
        alignment: offer.alignment,
        pack_limit: offer.pack_limit,
        synchronous: false,
        reaches_host: false,
        zero_copy: false,
        watches_mappings: false,
    };
    let details = offer.details.iter().map(|(label, value)| (&*label.clone().leak(), value.clone())).collect();
    let link = RankLink { cluster: Arc::clone(cluster), index, device: offer.device, name };
    Arc::new(RemoteDevice::new(Box::new(link), info, details, Fit::Ask))
}

impl Backend for RankBackend {
    fn claims(&self, image: &Image<'_>) -> bool {
        self.local.claims(image)
    }

    fn vendor(&self) -> Option<Vendor> {
        self.local.vendor()
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        self.devices.get_or_init(|| self.find_devices()).clone()
    }
}

struct RankLink {
    cluster: Arc<Cluster>,
    index: usize,
    device: u32,
    name: String,
}

impl Link for RankLink {
    fn name(&self) -> &str {
        &self.name
    }

    fn open(&self) -> Result<Box<dyn Channel>> {
        let rank = &self.cluster.ranks[self.index];
        let mut control = self.cluster.control(rank)?;
        control.channels_opened += 1;
        let route = Route { rank: rank.number, channel: control.channels_opened };
        let channel = MpiChannel::new(self.cluster.world, route)?;
        control.send(&ControlMessage::Open { device: self.device, channel: route.channel })?;
        Ok(Box::new(channel))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_of_a_host_share_its_devices() {
        let shares =
            |devices, ranks| Vec::from_iter((0..ranks).map(|rank| Vec::from_iter(share(devices, rank, ranks))));
        assert_eq!(shares(3, 1), [[0, 1, 2]]);
        assert_eq!(shares(5, 2), [&[0, 2, 4][..], &[1, 3]]);
        assert_eq!(shares(2, 2), [[0], [1]]);
        assert_eq!(shares(2, 3), [[0], [1], [0]]);
        assert_eq!(shares(1, 3), [[0], [0], [0]]);
        assert_eq!(shares(0, 2), [[0; 0]; 2]);
    }
}
