//! The back end of checked devices: isolated ones, whose memory the agent hands out.

use std::any::Any;
use std::sync::Arc;

use ferry_check_wire::{HostCall, Reply};
use ferry_device::{Backend, Device, DeviceAddr, DeviceError, DeviceInfo, HostMemory, Module, Queue, Result, Setup};
use ferry_model::{HostAddr, HostRange, Image};
use ferry_remote::IsolatedBackend;

use crate::link::Link;
use crate::queue::CheckedQueue;
use crate::{agent, construct};

/// That of pinned and managed memory.
const HOST_ALIGNMENT: usize = 64;

/// It must be the runtime's only back end, so that its devices' indices are their numbers.
pub struct CheckedBackend(pub IsolatedBackend);

impl Backend for CheckedBackend {
    fn claims(&self, image: &Image<'_>) -> bool {
        self.0.claims(image)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let check = |(index, isolated): (usize, Arc<dyn Device>)| -> Result<Arc<dyn Device>> {
            // Each mapping gets an allocation of its own, and is announced before anything is copied.
            let info =
                DeviceInfo { synchronous: true, pack_limit: 0, watches_mappings: true, ..isolated.info().clone() };
            let remote = (isolated as Arc<dyn Any + Send + Sync>).downcast();
            let remote = remote.map_err(|_| DeviceError::new("only isolated devices can be checked"))?;
            Ok(Arc::new(CheckedDevice { info, link: Arc::new(Link::new(index, remote)) }))
        };
        self.0.devices()?.into_iter().enumerate().map(check).collect()
    }
}

pub struct CheckedDevice {
    info: DeviceInfo,
    pub link: Arc<Link>,
}

impl Device for CheckedDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fit(&self, image: &Image<'_>) -> Result<u32> {
        self.link.remote.fit(image)
    }

    fn stage(&self, image: &Image<'_>, setup: Setup) -> Result<Arc<dyn Module>> {
        self.link.remote.stage(image, setup)
    }

    fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr> {
        allocate(Some(self.link.index), len, align).map(|address| DeviceAddr(address as u64))
    }

    unsafe fn release(&self, address: DeviceAddr, _len: usize, _align: usize) {
        agent::tell(HostCall::Release { device: Some(self.link.index), address: address.0 as usize });
    }

    fn allocate_host(&self, _kind: HostMemory, len: usize) -> Result<HostAddr> {
        allocate(None, len, HOST_ALIGNMENT).map(HostAddr)
    }

    unsafe fn release_host(&self, _kind: HostMemory, address: HostAddr, _len: usize) {
        agent::tell(HostCall::Release { device: None, address: address.0 });
    }

    fn team_memory(&self) -> usize {
        self.link.remote.team_memory()
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CheckedQueue { link: Arc::clone(&self.link), isolated: self.link.remote.queue()? }))
    }

    /// A copy between two devices goes through the host, so that each address is held against its own device.
    fn connect(&self, source: &dyn Device) -> bool {
        std::ptr::addr_eq(self, source)
    }

    fn unmapped(&self, range: HostRange) {
        let ending = construct::with(|construct| construct.ending(range)).unwrap_or_default();
        agent::tell(HostCall::Unmapped { device: self.link.index, host: range.begin.0, ending });
    }
}

fn allocate(device: Option<usize>, len: usize, align: usize) -> Result<usize> {
    match agent::ask(HostCall::Allocate { device, len, align })? {
        Reply::Address(address) => Ok(address),
        _ => Err(DeviceError::OutOfMemory),
    }
}
