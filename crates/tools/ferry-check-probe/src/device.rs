//! The back end of checked devices: isolated ones, whose memory the agent hands out.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use ferry_check_wire::{Call, Reply};
use ferry_device::{Backend, Device, DeviceAddr, DeviceError, DeviceInfo, Module, Queue, Result, Setup};
use ferry_model::{HostRange, Image};
use ferry_remote::{IsolatedBackend, RemoteDevice};

use crate::queue::CheckedQueue;
use crate::{agent, construct};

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
            Ok(Arc::new(CheckedDevice { info, link: Arc::new(Link { index, remote, ordering: Mutex::default() }) }))
        };
        self.0.devices()?.into_iter().enumerate().map(check).collect()
    }
}

/// The way from the program's agent to that of one device.
pub struct Link {
    pub index: usize,
    pub remote: Arc<RemoteDevice>,
    /// Held from when orders are taken until they are applied, so that they arrive in order.
    ordering: Mutex<()>,
}

impl Link {
    /// Makes a call that is answered by orders, and has the device apply them.
    pub fn order(&self, call: &Call) -> Result<()> {
        let _ordering = self.ordering.lock().unwrap_or_else(PoisonError::into_inner);
        let Reply::Orders(orders) = agent::call(call)? else { return Ok(()) };
        let complaint = self.remote.ask(&orders)?;
        if complaint.is_empty() {
            Ok(())
        } else {
            Err(DeviceError::new(String::from_utf8_lossy(&complaint).into_owned()))
        }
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
        match agent::call(&Call::Allocate { device: self.link.index, len, align })? {
            Reply::Address(address) => Ok(DeviceAddr(address as u64)),
            _ => Err(DeviceError::OutOfMemory),
        }
    }

    unsafe fn release(&self, address: DeviceAddr, _len: usize, _align: usize) {
        agent::tell(&Call::Release { device: self.link.index, address: address.0 as usize });
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CheckedQueue { link: Arc::clone(&self.link), isolated: self.link.remote.queue()? }))
    }

    /// A copy between two devices goes through the host, so that each address is held against its own device.
    fn connect(&self, source: &dyn Device) -> bool {
        std::ptr::addr_eq(self, source)
    }

    fn unmapped(&self, range: HostRange) {
        let at = construct::with(|construct| construct.at.clone()).flatten();
        agent::tell(&Call::Unmapped { device: self.link.index, host: range.begin.0, at });
    }
}
