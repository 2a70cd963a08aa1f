//! An image that a server has loaded. Its bytes are sent when it is opened.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, OnceLock};

use ferry_device::{DeviceAddr, DeviceError, Kernel, Module, Queue, Result, Setup, Symbol};
use ferry_model::{HostAddr, Image, ImageFormat};

use super::connection::Connection;
use super::request::call;
use crate::wire::{Answer, Bytes, Step};
use crate::{libraries, unpoisoned};

pub struct RemoteModule {
    connection: Arc<Connection>,
    setup: Setup,
    is_native: bool,
    /// Until the server has it.
    image: Mutex<Option<Arc<[u8]>>>,
    /// The server's number for the module.
    loaded: OnceLock<Result<u64>>,
    kernels: Mutex<BTreeMap<CString, Kernel>>,
}

impl RemoteModule {
    pub fn new(connection: Arc<Connection>, image: &Image<'_>, setup: Setup) -> Self {
        let (is_native, image) = (image.format == ImageFormat::X86_64, Mutex::new(Some(image.bytes.into())));
        Self { connection, setup, is_native, image, loaded: OnceLock::new(), kernels: Mutex::default() }
    }

    fn id(&self) -> Result<u64> {
        self.loaded.get().cloned().unwrap_or_else(|| Err(DeviceError::new("the device image has not been loaded")))
    }

    fn call(&self, step: impl FnOnce(u64) -> Step<'static>) -> Result<()> {
        call(&self.connection, &step(self.id()?), &[]).map(drop)
    }
}

impl Module for RemoteModule {
    fn open(&self) -> Result<()> {
        let Some(image) = unpoisoned(self.image.lock()).clone() else { return self.id().map(drop) };
        // This enters the dynamic loader, so each thread does it before it waits for another.
        let libraries = if self.is_native { libraries::needed_by(&image) } else { Vec::new() };
        self.loaded.get_or_init(|| {
            let Setup { number: device, device_count } = self.setup;
            let load = Step::Load { len: image.len(), libraries: Bytes(&libraries), number: device.0, device_count };
            call(&self.connection, &load, &image).and_then(Answer::number)
        });
        *unpoisoned(self.image.lock()) = None;
        self.id().map(drop)
    }

    fn variable(&self, name: &CStr) -> Result<Option<Symbol>> {
        let step = Step::Variable { module: self.id()?, name: Bytes(name.to_bytes_with_nul()) };
        Ok(match call(&self.connection, &step, &[])? {
            Answer::Symbol { address, size } => Some(Symbol { address: DeviceAddr(address), size }),
            _ => None,
        })
    }

    fn kernel(&self, name: &CStr) -> Result<Option<Kernel>> {
        if let Some(&kernel) = unpoisoned(self.kernels.lock()).get(name) {
            return Ok(Some(kernel));
        }
        let step = Step::Kernel { module: self.id()?, name: Bytes(name.to_bytes_with_nul()) };
        let Answer::Number(kernel) = call(&self.connection, &step, &[])? else { return Ok(None) };
        Ok(Some(*unpoisoned(self.kernels.lock()).entry(name.into()).or_insert(Kernel(kernel))))
    }

    fn share(&self, name: &CStr, first: DeviceAddr) -> Result<()> {
        let step = Step::Share { module: self.id()?, name: Bytes(name.to_bytes_with_nul()), first: first.0 };
        call(&self.connection, &step, &[]).map(drop)
    }

    fn start(&self, queue: &mut dyn Queue, indirect: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        queue.finish()?;
        let words: Vec<_> = indirect.iter().flat_map(|(host, device)| [host.0 as u64, device.0]).collect();
        call(&self.connection, &Step::Start { module: self.id()?, indirect: Bytes::of_words(&words) }, &[]).map(drop)
    }

    fn stop(&self, queue: &mut dyn Queue) -> Result<()> {
        queue.finish()?;
        // A forked process that exits has no device of its own to stop.
        if self.connection.is_inherited() { Ok(()) } else { self.call(|module| Step::Stop { module }) }
    }
}

impl Drop for RemoteModule {
    fn drop(&mut self) {
        let _ = self.call(|module| Step::Unload { module });
    }
}
