//! One thread's bindings, one to each device that it has used.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;

use ferry_core::{DeviceBinding, Environment, Result, Runtime};
use ferry_model::Location;

use crate::policy;
use crate::process::runtime;

pub struct Bindings {
    pub runtime: &'static Runtime,
    /// The number of the latest device, and the runtime's generation when that was last seen ready.
    ready: (c_int, u64),
    /// In a fixed place, so that the processor can start on it before libomp has named the default device.
    latest: Option<Box<DeviceBinding>>,
    /// By device number.
    others: Vec<Option<Box<DeviceBinding>>>,
}

impl Default for Bindings {
    fn default() -> Self {
        // libomp computes with floating point when it starts, and ferry may be what starts it.
        ferry_sys::float::keeping_flags(policy::default_device);
        Self { runtime: runtime(), ready: (0, 0), latest: None, others: Vec::new() }
    }
}

impl Bindings {
    /// The binding of a construct, or `None` if it runs on the host.
    #[inline(always)]
    pub fn of_construct(&mut self, device: i64, location: Location) -> Option<&mut DeviceBinding> {
        if self.ready != (policy::construct_number(device), self.runtime.generation()) {
            self.switch_for_construct(device, location)?;
        }
        self.latest.as_deref_mut()
    }

    #[inline(never)]
    fn switch_for_construct(&mut self, device: i64, location: Location) -> Option<()> {
        let binding = self.to(policy::construct_device(device, location)?);
        binding.map_or_else(|error| policy::fatal(error.at(location)), |_| Some(()))
    }

    #[inline]
    pub fn to(&mut self, environment: &Arc<Environment>) -> Result<&mut DeviceBinding> {
        let index = environment.number().index();
        if let Some(other) = self.latest.take_if(|_| self.ready.0 as usize != index) {
            let place = std::mem::take(&mut self.ready).0 as usize;
            self.others.resize_with(self.others.len().max(place + 1), || None);
            self.others[place] = Some(other);
        }
        let binding = match self.latest.take().or_else(|| self.others.get_mut(index)?.take()) {
            Some(binding) => binding,
            None => Box::new(DeviceBinding::new(environment)?),
        };
        self.ready = (index as c_int, environment.loaded_generation());
        Ok(self.latest.insert(binding))
    }
}

impl Drop for Bindings {
    fn drop(&mut self) {
        self.others.drain(..).chain([self.latest.take()]).flatten().for_each(|binding| binding.retire());
    }
}
