//! What the library does when it is run as a program: it serves devices to another process.

use std::ffi::OsString;
use std::sync::Arc;

use ferry_device::{Device, DeviceError, Result};
use ferry_remote::Service;

use crate::Settings;

/// `arguments` start with the library's path.
pub fn serve(arguments: &[OsString]) -> ! {
    match arguments.get(1).and_then(|role| role.to_str()) {
        Some("isolated") => ferry_remote::serve_isolated(arguments, isolated_service),
        Some("rank") => ferry_remote::serve_rank(devices_of),
        _ => {
            ferry_inspect::print(format_args!("this is ferry's runtime library; see `ferry --help`"));
            std::process::exit(2)
        }
    }
}

/// A server has one CPU device. The program has already warned of any setting that cannot be read.
fn devices_of(kind: &str) -> Result<Vec<Arc<dyn Device>>> {
    let (mut settings, _) = Settings::read(crate::reader::environment);
    (settings.cpu.devices, settings.cpu.zero_copy) = (1, false);
    let backend = settings.local_backends().into_iter().find(|(known, _)| known.name() == kind);
    backend.ok_or_else(|| DeviceError::new(format!("there is no kind of device called {kind:?}")))?.1.devices()
}

fn isolated_service(name: &str) -> Result<Service> {
    let cpu = || Ok(devices_of("cpu")?.remove(0));
    match name {
        "cpu" => cpu().map(Service::of),
        ferry_check_probe::SERVICE => ferry_check_probe::service(cpu()?),
        _ => Err(DeviceError::new(format!("there is no service called {name:?}"))),
    }
}
