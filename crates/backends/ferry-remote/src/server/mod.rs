//! The device's side of the protocol. Each channel has a thread of its own, with its own queue of the device.
//!
//! The client is another part of the same program, and is trusted as a back end trusts the core: device addresses are
//! not checked. Everything that would make the server itself go astray is: lengths, numbers of modules and kernels,
//! and the encoding.

mod modules;
mod session;
mod transfers;

use std::sync::Arc;

use ferry_device::{Device, DeviceAddr, DeviceError, Module, Result};
use ferry_model::HostAddr;
use modules::Modules;
pub use modules::served_device_count;
pub(crate) use session::Session;

use crate::channel::Channel;
use crate::process::{self, Activity};

/// Takes a note from the client, and gives the answer.
pub type NoteHandler = Box<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

/// Is told of the images that a server has, each under its number.
pub trait ImageObserver: Send + Sync {
    /// None of its kernels has run yet.
    fn loaded(&self, number: u64, image: &[u8], module: &dyn Module) -> Result<()>;

    /// See [`Module::start`].
    fn starting(&self, indirect: &[(HostAddr, DeviceAddr)]);

    fn unloading(&self, number: u64);
}

/// What a server offers.
pub struct Service {
    pub device: Arc<dyn Device>,
    pub notes: Option<NoteHandler>,
    pub images: Option<Box<dyn ImageObserver>>,
    /// Whether the device's addresses are this process's own, so that large copies may bypass its queue.
    pub direct: bool,
}

impl Service {
    pub fn of(device: Arc<dyn Device>) -> Self {
        let direct = device.info().synchronous && device.info().reaches_host;
        Self { device, notes: None, images: None, direct }
    }
}

pub struct Server {
    service: Service,
    modules: Modules,
}

impl Server {
    pub fn new(service: Service) -> Arc<Self> {
        Arc::new(Self { service, modules: Modules::default() })
    }

    /// Answers `channel` on a new thread, for as long as the process lives. A malformed request ends the process.
    pub fn serve(self: &Arc<Self>, channel: Box<dyn Channel>, activity: &'static Activity) -> Result<()> {
        let server = Arc::clone(self);
        let thread = std::thread::Builder::new().name("ferry-device".into()).stack_size(process::kernel_stack_size());
        let started = thread.spawn(move || {
            process::watch_thread(activity);
            let Err(error) = Session::new(&server, channel, activity).and_then(Session::run);
            process::fail(&error);
        });
        started.map(drop).map_err(|error| DeviceError::new(format!("cannot start a thread for the device: {error}")))
    }
}
