//! The way from the program's agent to that of one device.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, PoisonError};

use ferry_check_wire::{HostCall, Reply};
use ferry_device::{DeviceError, Result};
use ferry_remote::RemoteDevice;

use crate::agent;

pub struct Link {
    pub index: usize,
    pub remote: Arc<RemoteDevice>,
    /// Held from when orders are taken until they are applied, so that they arrive in order.
    ordering: Mutex<()>,
}

impl Link {
    pub fn new(index: usize, remote: Arc<RemoteDevice>) -> Self {
        Self { index, remote, ordering: Mutex::default() }
    }

    /// Makes a call that is answered by orders, and has the device apply them.
    pub fn order(&self, call: HostCall) -> Result<()> {
        let _ordering = self.ordering.lock().unwrap_or_else(PoisonError::into_inner);
        let complaint = match agent::ask(call)? {
            Reply::Orders(orders) if !orders.is_empty() => self.remote.ask(&orders)?,
            _ => Vec::new(),
        };
        if complaint.is_empty() {
            Ok(())
        } else {
            Err(DeviceError::new(String::from_utf8_lossy(&complaint).into_owned()))
        }
    }
}
