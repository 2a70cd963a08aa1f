//! Finding devices, and what can be done with one.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ferry_core::{Environment, Observers};
use ferry_device::{DeviceError, DeviceNum, Queue};
use ferry_setup::{DeviceKind, Settings};

use crate::{Error, ErrorKind};

/// The devices of this machine, GPUs first. They are sought once, under the `FERRY_*` variables of that moment.
///
/// ```
/// for device in ferry::devices()? {
///     println!("{}: {}, {} MiB", device.id(), device.name(), device.memory() >> 20);
/// }
/// # Ok::<(), ferry::Error>(())
/// ```
///
/// # Errors
/// If there is none, or `FERRY_DEVICE` asks for isolated ones. The error says why.
pub fn devices() -> Result<Vec<Device>, Error> {
    static FOUND: OnceLock<Result<Vec<Environment>, Error>> = OnceLock::new();
    let found = FOUND.get_or_init(discover).as_ref().map_err(Clone::clone)?;
    Ok(found.iter().map(|environment| Device { environment, count: found.len() }).collect())
}

fn discover() -> Result<Vec<Environment>, Error> {
    let settings = Settings::from_environment();
    if settings.device == Some(DeviceKind::Isolated) {
        let message = "FERRY_DEVICE asks for isolated devices, which only libomptarget.so has; set it to cpu or cuda";
        return Err(Error::new(ErrorKind::NoDevice, message));
    }
    let (mut devices, mut message) = (Vec::new(), String::from("there is no device"));
    for backend in settings.backends() {
        match backend.devices() {
            Ok(found) => devices.extend(found),
            Err(error) => message += &format!("; {}", Error::device(error)),
        }
    }
    if devices.is_empty() {
        return Err(Error::new(ErrorKind::NoDevice, message));
    }
    let observers = Arc::new(Observers::new(Vec::new()));
    let environment =
        |(device, number)| Environment::new(DeviceNum(number), device, settings.core, Arc::clone(&observers));
    Ok(devices.into_iter().zip(0..DeviceNum::LIMIT as u32).map(environment).collect())
}

/// A handle to a GPU or a CPU device. Each has memory of its own, and any number of threads may use it at once.
#[derive(Clone)]
pub struct Device {
    pub(crate) environment: &'static Environment,
    /// How many devices there are.
    pub(crate) count: usize,
}

impl Device {
    /// A name that no other device has, such as `CPU-0`.
    pub fn id(&self) -> &str {
        &self.environment.device().info().uid
    }

    /// The model's name.
    pub fn name(&self) -> &str {
        &self.environment.device().info().name
    }

    /// All of its memory, in bytes.
    pub fn memory(&self) -> usize {
        self.environment.device().info().memory
    }

    /// Whether `image` was built for a device like this one.
    pub fn can_run(&self, image: &[u8]) -> bool {
        ferry_abi::container::image(image).is_ok_and(|image| self.environment.device().fit(&image).is_ok())
    }

    /// Queues some work, and waits until none of it is running, whether or not it failed.
    pub(crate) fn with_queue(&self, work: impl FnOnce(&mut dyn Queue) -> Result<(), DeviceError>) -> Result<(), Error> {
        self.environment.with_queue(work).map_err(Error::device)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.environment, other.environment)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.id()).finish()
    }
}
