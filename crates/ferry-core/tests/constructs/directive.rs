//! One directive's arrays as a compiler lays them out, and a thread that runs them.

use std::sync::Arc;

use ferry_abi::layout::MapArrays;
use ferry_abi::{Clauses, Convention, Geometry, HostAddr, Items, Location, MapType};
use ferry_core::{ConstructKind, Environment, KernelEntry, Lane, Options, Region, Result};
use ferry_device::pool::PoolLimits;
use ferry_device::{Device, DeviceNum, Kernel};

#[derive(Default, Clone)]
pub struct Directive {
    bases: Vec<HostAddr>,
    begins: Vec<HostAddr>,
    sizes: Vec<i64>,
    types: Vec<MapType>,
}

impl Directive {
    pub fn item(mut self, base: HostAddr, begin: HostAddr, size: usize, flags: MapType) -> Self {
        self.bases.push(base);
        self.begins.push(begin);
        self.sizes.push(size as i64);
        self.types.push(flags);
        self
    }

    pub fn section(self, begin: HostAddr, size: usize, flags: MapType) -> Self {
        self.item(begin, begin, size, flags)
    }
}

/// With `largest` at zero nothing is pooled, so the device sees every allocation and every stale access.
pub fn environment(device: impl Device, largest: Option<usize>) -> Arc<Environment> {
    let options = Options { pool: PoolLimits { largest, idle: None }, ..Options::default() };
    Arc::new(Environment::new(DeviceNum(0), Arc::new(device), options, Arc::default()))
}

pub struct Worker {
    pub environment: Arc<Environment>,
    pub kernel: Kernel,
    pub nowait: bool,
    lane: Box<Lane>,
    items: Items,
    /// In one place from run to run, as a compiler's constant array is.
    types: Vec<MapType>,
}

impl Worker {
    pub fn new(environment: &Arc<Environment>, kernel: Kernel) -> Self {
        let lane = environment.lane().unwrap();
        Self {
            environment: Arc::clone(environment),
            kernel,
            nowait: false,
            lane,
            items: Items::default(),
            types: Vec::with_capacity(64),
        }
    }

    /// # Safety
    /// The directive must name live host memory that no reference points to.
    pub unsafe fn run(&mut self, kind: ConstructKind, directive: &Directive) -> Result<()> {
        self.types.clone_from(&directive.types);
        let Directive { bases, begins, sizes, .. } = directive;
        let arrays = MapArrays::plain(bases.as_ptr().cast_mut(), begins.as_ptr(), sizes.as_ptr(), self.types.as_ptr());
        let (clauses, nowait) = (Clauses { count: directive.types.len(), arrays }, self.nowait);
        let Self { environment, lane, items, .. } = self;
        let (location, geometry) = (Location::default(), Geometry::default());
        let kernel = KernelEntry { handle: self.kernel, ..KernelEntry::default() };
        let region = Region { kernel, geometry, convention: Convention::NoEnvironment };
        let directive = ferry_core::Directive { clauses, location, nowait };
        // SAFETY: the caller's promise.
        unsafe {
            match kind {
                ConstructKind::Target => environment.target(lane, items, &directive, &region),
                ConstructKind::Update => environment.update(lane, items, directive),
                ConstructKind::Enter => environment.enter(lane, items, &directive),
                ConstructKind::Exit => environment.exit(lane, items, &directive),
            }
        }
    }

    pub fn retire(self) {
        self.environment.recycle(self.lane);
        self.environment.trim();
    }
}
