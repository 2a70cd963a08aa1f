//! A stand-in for NVIDIA's `libcuda.so.1`. `docs/gpu-testing.md` says what it checks and how to set it up.
//!
//! One lock guards everything. Queued work runs under it, on the thread that waits for that work, and no earlier.

mod api;
mod error;
mod image;
mod memory;
mod ptx;
mod settings;
mod stream;

use std::cell::Cell;
use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard};

use error::{Result, Stop, misuse};

/// A GPU and its primary context, which is the only kind.
struct Gpu {
    sm: u32,
    retained: u32,
    /// The error of a kernel, which every later call repeats.
    fault: Option<c_int>,
    stack_limit: usize,
    heap_limit: usize,
    heap_used: usize,
    default_stream: usize,
}

/// Objects by handle. Handles are never reused, and those of different kinds never coincide.
struct Table<T> {
    kind: &'static str,
    first: usize,
    objects: Vec<Option<T>>,
}

impl<T> Table<T> {
    fn new(kind: &'static str, first: usize) -> Self {
        Self { kind, first, objects: Vec::new() }
    }

    fn add(&mut self, object: T) -> usize {
        self.objects.push(Some(object));
        self.first + self.objects.len() - 1
    }

    fn find(&mut self, handle: usize) -> Option<&mut T> {
        self.objects.get_mut(handle.wrapping_sub(self.first))?.as_mut()
    }

    fn get(&mut self, handle: usize) -> &mut T {
        let kind = self.kind;
        self.find(handle).unwrap_or_else(|| misuse!("{handle:#x} is not a live {kind}"))
    }

    fn remove(&mut self, handle: usize) -> T {
        self.get(handle);
        self.objects[handle - self.first].take().expect("it was just found")
    }

    fn handles(&self) -> std::ops::Range<usize> {
        self.first..self.first + self.objects.len()
    }
}

struct Driver {
    settings: settings::Settings,
    log: Option<File>,
    initialised: bool,
    gpus: Vec<Gpu>,
    memory: memory::Memory,
    streams: Table<stream::Stream>,
    events: Table<stream::Event>,
    modules: Table<image::Module>,
    functions: Table<image::Function>,
}

thread_local! {
    /// The GPU whose context is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

impl Driver {
    fn new() -> Self {
        let settings = settings::Settings::read();
        let mut streams = Table::new("stream", 1 << 32);
        let gpu = |(number, &sm)| Gpu {
            sm,
            retained: 0,
            fault: None,
            stack_limit: 1024,
            heap_limit: 8 << 20,
            heap_used: 0,
            default_stream: streams.add(stream::Stream::new(number)),
        };
        let open = |path| File::options().create(true).append(true).open(path).expect("STAND_IN_LOG can be written");
        Self {
            gpus: settings.gpus.iter().enumerate().map(gpu).collect(),
            log: settings.log.as_ref().map(open),
            settings,
            initialised: false,
            memory: memory::Memory::new(),
            streams,
            events: Table::new("event", 2 << 32),
            modules: Table::new("module", 3 << 32),
            functions: Table::new("function", 4 << 32),
        }
    }

    fn lock() -> MutexGuard<'static, Self> {
        static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| Mutex::new(Driver::new()));
        DRIVER.lock().expect("a panic aborts")
    }

    fn note(&mut self, line: &str) {
        if let Some(log) = &mut self.log {
            log.write_all(format!("{line}\n").as_bytes()).expect("STAND_IN_LOG can be written");
        }
    }

    fn healthy(&self, gpu: usize) -> Result<usize> {
        self.gpus[gpu].fault.map_or(Ok(gpu), |code| Err(Stop::Error(code)))
    }

    /// The GPU of the calling thread's context.
    fn current(&self) -> Result<usize> {
        self.healthy(CURRENT.get().unwrap_or_else(|| misuse!("no context is current")))
    }

    fn require_current(&self, gpu: usize) -> Result<()> {
        let current = self.current()?;
        if current != gpu {
            misuse!("the object belongs to GPU {gpu}, but the context of GPU {current} is current");
        }
        Ok(())
    }
}

static IS_SHUT_DOWN: AtomicBool = AtomicBool::new(false);

/// The exit handler that `cuInit` registers.
extern "C" fn shut_down() {
    if IS_SHUT_DOWN.swap(true, Relaxed) {
        misuse!("its exit handlers have run out of order");
    }
}

/// NVIDIA's library has static objects too, whose destructors it registers as soon as it is loaded.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn destroy() {
        IS_SHUT_DOWN.store(true, Relaxed);
    }
    extern "C" fn construct() {
        // SAFETY: the handler goes with the library.
        unsafe { libc::atexit(destroy) };
    }
    construct
};

/// Runs one API call. A `body` that pauses is run again from its start, after other threads have had a turn.
fn call(name: &'static str, mut body: impl FnMut(&mut Driver) -> Result<()>) -> c_int {
    static PROCESS: LazyLock<u32> = LazyLock::new(std::process::id);
    if *PROCESS != std::process::id() {
        return error::AFTER_FORK;
    }
    if IS_SHUT_DOWN.load(Relaxed) {
        return error::AFTER_EXIT;
    }
    error::CALL.set(name);
    let mut driver = Driver::lock();
    driver.note(name);
    if let Some(code) = driver.settings.failure.as_mut().and_then(|failure| failure.code_for(name)) {
        return code;
    }
    if !driver.initialised && !["cuInit", "cuDriverGetVersion"].contains(&name) {
        misuse!("cuInit has not succeeded");
    }
    loop {
        match body(&mut driver) {
            Ok(()) => return 0,
            Err(Stop::Error(code)) => return code,
            Err(Stop::Pause(time)) => {
                drop(driver);
                std::thread::sleep(time);
                driver = Driver::lock();
            }
        }
    }
}
