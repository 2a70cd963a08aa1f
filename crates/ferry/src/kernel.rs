//! Images, their kernels, and launches.

use std::ffi::CString;
use std::fmt;
use std::sync::{Arc, OnceLock};

use ferry_device::{Module, Setup};
use ferry_model::{Convention, Geometry};

use crate::{Device, Error, ErrorKind};

/// One device's copy of an image, from [`Device::load`]. It is unloaded when it and all of its kernels are dropped.
#[derive(Clone)]
pub struct Image(Arc<Loaded>);

struct Loaded {
    device: Device,
    module: Arc<dyn Module>,
    /// In order of name. `None` if only the device can tell.
    functions: Option<Vec<String>>,
    /// Set by the first launch, which runs the image's constructors.
    started: OnceLock<Result<(), Error>>,
}

impl Device {
    /// Gives this device its own copy of an image: a shared object for a CPU device, a cubin or PTX for a GPU.
    ///
    /// None of the image's code runs before its first launch.
    ///
    /// # Errors
    /// If the image is malformed, or was built for another kind of device.
    pub fn load(&self, image: &[u8]) -> Result<Image, Error> {
        let (device, image) = (self.environment.device(), ferry_abi::container::image(image).map_err(Error::image)?);
        device.fit(&image).map_err(Error::image)?;
        let setup = Setup { number: self.environment.number(), device_count: self.count };
        Ok(Image::new(self.clone(), device.stage(&image, setup).map_err(Error::image)?, image.functions()))
    }
}

impl Image {
    pub(crate) fn new(device: Device, module: Arc<dyn Module>, functions: Option<Vec<String>>) -> Self {
        Self(Arc::new(Loaded { device, module, functions, started: OnceLock::new() }))
    }

    /// The kernel with the symbol `name`.
    ///
    /// # Errors
    /// If the image exports no such function.
    pub fn kernel(&self, name: &str) -> Result<Kernel, Error> {
        let is_exported = self.0.functions.as_ref().is_none_or(|all| all.binary_search_by_key(&name, |it| it).is_ok());
        let name = CString::new(name).ok().filter(|_| is_exported).ok_or_else(|| no_kernel(name))?;
        Ok(Kernel { image: self.clone(), name, handle: OnceLock::new() })
    }
}

fn no_kernel(name: &str) -> Error {
    Error::new(
        ErrorKind::Image,
        format!("the image exports no kernel {name:?}; its symbol must be public and unmangled"),
    )
}

impl Loaded {
    fn start(&self) -> Result<(), Error> {
        let start = || {
            self.module.open().map_err(Error::image)?;
            self.device.with_queue(|queue| self.module.start(queue, &[]))
        };
        self.started.get_or_init(start).clone()
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Some(Ok(())) = self.started.get() {
            // The image goes whether or not its destructors succeed.
            let _ = self.device.with_queue(|queue| self.module.stop(queue));
        }
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image").field("device", &self.0.device).finish_non_exhaustive()
    }
}

/// How a kernel is started. What is not set, or is set to 0, is left to the device.
///
/// On a GPU, teams are blocks. A CPU device calls a kernel once, and the kernel starts any threads that it wants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct Launch {
    teams: u32,
    threads: u32,
    trip_count: u64,
    convention: Convention,
}

impl Launch {
    /// With nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of teams.
    pub fn teams(self, teams: u32) -> Self {
        Self { teams, ..self }
    }

    /// The most threads in a team.
    pub fn threads(self, threads: u32) -> Self {
        Self { threads, ..self }
    }

    /// The iterations of the kernel's loop, from which a GPU chooses the number of teams.
    pub fn trip_count(self, trip_count: u64) -> Self {
        Self { trip_count, ..self }
    }

    /// Passes a launch environment before the arguments, as the OpenMP kernels of clang 18 to 22 expect.
    pub fn with_environment(self) -> Self {
        Self { convention: Convention::EnvironmentFirst, ..self }
    }

    /// Passes the arguments as the OpenMP kernels of clang 23 expect: the launch environment comes last, and on a CPU
    /// device the kernel takes one array of their addresses.
    pub fn with_argument_array(self) -> Self {
        Self { convention: Convention::PointerArray, ..self }
    }
}

/// A function of an [`Image`], which it keeps loaded.
#[derive(Clone)]
pub struct Kernel {
    image: Image,
    name: CString,
    handle: OnceLock<ferry_device::Kernel>,
}

impl Kernel {
    /// Runs the kernel, and waits for it.
    ///
    /// # Safety
    /// - The kernel must take these arguments, each as one 64-bit integer or pointer.
    /// - It must stay inside the mappings that it is given, write only initialised bytes to them, and keep none of
    ///   their addresses after it returns.
    /// - It must not race with another launch, on a mapping that both were given or on the image's variables.
    /// - The image's constructors run in its first launch, and its destructors when it is unloaded. They too must be
    ///   sound, as must the libraries that the image loads.
    ///
    /// # Errors
    /// If a mapping is on another device, the image cannot be linked, or the device reports a fault.
    pub unsafe fn launch(&self, launch: Launch, arguments: &[&dyn Argument]) -> Result<(), Error> {
        let device = &self.image.0.device;
        let mut words = Vec::with_capacity(arguments.len() + 1);
        let convention = launch.convention;
        for (index, word) in arguments.iter().map(|argument| argument.word()).enumerate() {
            if let Some(other) = word.device.filter(|&other| other != device) {
                let (name, other, own) = (&self.name, other.id(), device.id());
                let message = format!("the argument at index {index} is mapped on {other}, but {name:?} is on {own}");
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            }
            words.push(word.bits);
        }
        // The device fills in the environment.
        convention.environment(words.len() + 1).into_iter().for_each(|index| words.insert(index, 0));
        let [teams, threads] = [launch.teams, launch.threads].map(|count| count.try_into().unwrap_or(i32::MAX));
        let (kernel, geometry) = (self.handle()?, &Geometry::new(teams, threads, launch.trip_count));
        let launch = ferry_device::Launch { kernel, arguments: &mut words, convention, geometry, nowait: false };
        // SAFETY: the kernel takes these words, and the mappings are borrowed until the wait is over.
        device.with_queue(|queue| unsafe { queue.launch(launch) })
    }

    fn handle(&self) -> Result<ferry_device::Kernel, Error> {
        if let Some(&handle) = self.handle.get() {
            return Ok(handle);
        }
        self.image.0.start()?;
        let found = self.image.0.module.kernel(&self.name).map_err(Error::image)?;
        let handle = found.ok_or_else(|| no_kernel(&self.name.to_string_lossy()))?;
        Ok(*self.handle.get_or_init(|| handle))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("name", &self.name).field("image", &self.image).finish_non_exhaustive()
    }
}

/// What a kernel can be given, as one 64-bit word.
///
/// | Argument | Word |
/// |---|---|
/// | an integer or `bool` | its value, extended to 64 bits |
/// | `f32`, `f64` | its bits, for `from_bits` |
/// | [`Mapped`](crate::Mapped), [`MappedMut`](crate::MappedMut) | the device address of the first element: aligned, and never null |
///
/// No other type can implement it.
pub trait Argument: sealed::Sealed {}

pub(crate) mod sealed {
    pub struct Word<'a> {
        pub(crate) bits: u64,
        /// Set for an address.
        pub(crate) device: Option<&'a crate::Device>,
    }

    pub trait Sealed {
        fn word(&self) -> Word<'_>;
    }
}

macro_rules! scalar_arguments {
    ($($type:ty),* => |$value:ident| $bits:expr) => {$(
        impl Argument for $type {}

        impl sealed::Sealed for $type {
            fn word(&self) -> sealed::Word<'_> {
                let $value = *self;
                sealed::Word { bits: $bits as u64, device: None }
            }
        }
    )*};
}

scalar_arguments!(bool, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize => |value| value);
scalar_arguments!(f32, f64 => |value| value.to_bits());
