//! One thread's lanes, one to each device that it has used.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;

use ferry_abi::Location;
use ferry_core::{Environment, Lane, Result, Runtime};

use crate::policy;
use crate::process::runtime;

/// A thread's way to one device.
pub struct Route {
    pub environment: Arc<Environment>,
    pub lane: Box<Lane>,
    number: c_int,
    /// The runtime's generation when the device was last seen ready.
    generation: u64,
}

pub struct Routes {
    pub runtime: &'static Runtime,
    /// In a fixed place, so that the processor can start on it before libomp has named the default device.
    latest: Option<Route>,
    /// By device number.
    others: Vec<Option<Route>>,
}

impl Default for Routes {
    fn default() -> Self {
        Self { runtime: runtime(), latest: None, others: Vec::new() }
    }
}

impl Routes {
    /// The route of a construct, or `None` if it runs on the host.
    #[inline(always)]
    pub fn of_construct(&mut self, device: i64, location: Location) -> Option<&mut Route> {
        let wanted = (policy::construct_number(device), self.runtime.generation());
        if !matches!(&self.latest, Some(route) if (route.number, route.generation) == wanted) {
            self.switch_for_construct(device, location)?;
        }
        self.latest.as_mut()
    }

    #[inline(never)]
    fn switch_for_construct(&mut self, device: i64, location: Location) -> Option<()> {
        let route = self.to(policy::construct_device(device, location)?);
        route.map_or_else(|error| policy::fatal(error.at(location)), |_| Some(()))
    }

    #[inline]
    pub fn to(&mut self, environment: &Arc<Environment>) -> Result<&mut Route> {
        let (index, generation) = (environment.number().index(), environment.loaded_generation());
        if let Some(other) = self.latest.take_if(|route| route.number as usize != index) {
            let place = other.number as usize;
            self.others.resize_with(self.others.len().max(place + 1), || None);
            self.others[place] = Some(other);
        }
        let route = match self.latest.take().or_else(|| self.others.get_mut(index)?.take()) {
            Some(route) => Route { generation, ..route },
            None => Route {
                environment: Arc::clone(environment),
                lane: environment.lane()?,
                number: index as c_int,
                generation,
            },
        };
        Ok(self.latest.insert(route))
    }
}

impl Drop for Routes {
    fn drop(&mut self) {
        let routes = self.others.drain(..).chain([self.latest.take()]).flatten();
        routes.for_each(|route| route.environment.recycle(route.lane));
    }
}
