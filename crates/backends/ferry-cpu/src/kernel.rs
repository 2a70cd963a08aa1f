//! Runs a kernel as a region. Its handle is its address, with its kind in the top bit.

use ferry_device::Kernel;
use ferry_model::{Geometry, HostAddr};
use ferry_sys::call;
use ferry_teams::{DeviceIcvs, Region, Site, TeamsClauses, Thread};

/// The kernel is shaped for a GPU, as Flang's are on every target. It has no call that forks its teams, and is run once
/// for each.
const PER_TEAM: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub struct Handle(pub Kernel);

impl Handle {
    pub fn new(function: HostAddr, is_per_team: bool) -> Self {
        Self(Kernel(function.0 as u64 | if is_per_team { PER_TEAM } else { 0 }))
    }

    #[inline(always)]
    pub fn is_per_team(self) -> bool {
        self.0.0 & PER_TEAM != 0
    }

    #[inline(always)]
    pub fn function(self) -> HostAddr {
        HostAddr((self.0.0 & !PER_TEAM) as usize)
    }

    /// # Safety
    /// `arguments` must be those that the kernel takes.
    #[inline(always)]
    pub unsafe fn run(self, device: &DeviceIcvs, geometry: &Geometry, arguments: &[u64]) {
        let function = self.function();
        // SAFETY: the function is a kernel of a loaded image, and these are its arguments.
        let kernel = |_: &Thread<'_>| unsafe { call::with_words(function.as_ptr(), arguments) };
        if !self.is_per_team() {
            region(device, geometry).run(kernel);
        } else {
            run_per_team(device, geometry, Site(function.0), &kernel);
        }
    }
}

#[inline(always)]
fn region<'a>(device: &'a DeviceIcvs, geometry: &Geometry) -> Region<'a> {
    Region { device, trip_count: geometry.trip_count, threads: geometry.threads[0], thread_limit: None }
}

fn clauses(geometry: &Geometry) -> TeamsClauses {
    TeamsClauses { num_teams: geometry.teams[0], thread_limit: geometry.threads[0] }
}

/// The number of teams that a launch gets.
pub fn teams(device: &DeviceIcvs, geometry: &Geometry) -> u32 {
    region(device, geometry).teams_for(clauses(geometry))
}

#[inline(never)]
fn run_per_team(device: &DeviceIcvs, geometry: &Geometry, site: Site, kernel: &(dyn Fn(&Thread<'_>) + Sync)) {
    let region = Region { thread_limit: Some(geometry.threads[0]), ..region(device, geometry) };
    match clauses(geometry) {
        // There may be no `teams` construct at all.
        TeamsClauses { num_teams: 1, .. } => region.run(kernel),
        clauses => region.run(|thread| thread.teams(site, clauses, kernel)),
    }
}
