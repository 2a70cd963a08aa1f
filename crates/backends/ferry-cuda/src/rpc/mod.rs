//! The host's side of LLVM's GPU C library, whose input and output, `abort` and `exit` are calls to the host.
//!
//! Each image has a client, which is told where its [`ports`] lie in pinned memory. A thread watches them while a
//! kernel of the image is in flight. It never calls the driver, where it could end up waiting for that kernel.

mod calls;
mod client;
mod files;
mod format;
mod heap;
mod ports;
mod stream;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

pub use client::Client;
use ferry_device::{DeviceAddr, DeviceError, Result};
use ferry_model::HostAddr;
use ferry_sys::unpoisoned;
use heap::Heap;
use ports::Ports;

use crate::gpu::{ALIGNMENT, Gpu};

/// One call is often followed by the next, so the thread does not sleep for this long.
const ALERT: Duration = Duration::from_micros(100);
const NAP: Duration = Duration::from_micros(250);
/// The thread goes on napping after the last kernel, so that the launches of a loop need not wake it.
const LINGER: Duration = Duration::from_millis(100);

/// A server and its memory, for one module.
pub struct Rpc {
    gpu: Arc<Gpu>,
    memory: HostAddr,
    heap: Option<DeviceAddr>,
    server: Arc<Server>,
    pub client: DeviceAddr,
    /// What the client must start with. The rest of it is zero, as it must be.
    pub words: Vec<u64>,
}

impl Rpc {
    /// The context must be current.
    pub fn start(gpu: &Arc<Gpu>, kind: Client, client: DeviceAddr) -> Result<Self> {
        let memory = gpu.pins.allocate(ports::LEN)?;
        // SAFETY: the block is new, and is freed only after the ports have been dropped.
        let ports = unsafe { Ports::new(memory, kind) };
        let words = ports.client_words();
        let server = Arc::new(Server { ports: Mutex::new(Some(ports)), ..Server::default() });
        let mut rpc = Self { gpu: Arc::clone(gpu), memory, heap: None, server: Arc::clone(&server), client, words };
        let heap_bytes = gpu.options.heap_bytes.unwrap_or(heap::DEFAULT_BYTES).max(1);
        rpc.heap = (kind == Client::Llvm19).then(|| gpu.allocate(heap_bytes, ALIGNMENT)).transpose()?;
        let heap = rpc.heap.map(|begin| Heap::new(begin, heap_bytes));
        ferry_sys::threads::spawn_in_background("ferry-rpc", move || server.serve(heap))
            .map_err(|error| DeviceError::new(format!("cannot start the thread that serves `printf`: {error}")))?;
        Ok(rpc)
    }

    pub fn server(&self) -> Arc<Server> {
        Arc::clone(&self.server)
    }
}

impl Drop for Rpc {
    /// The child of a `fork` can enter no context, and has no thread that would let go of the lock.
    fn drop(&mut self) {
        if self.gpu.enter().is_ok() {
            *unpoisoned(self.server.ports.lock()) = None;
            self.server.wake.notify_one();
            // SAFETY: the thread has let go of the memory, and the module's kernels have ended.
            unsafe {
                self.gpu.pins.release(self.memory);
                self.heap.into_iter().for_each(|heap| self.gpu.release(heap));
            }
        }
    }
}

#[derive(Default)]
pub struct Server {
    /// The thread holds this lock unless it sleeps. `None` ends it.
    ports: Mutex<Option<Ports>>,
    wake: Condvar,
    is_asleep: AtomicBool,
    /// How many kernels have been launched, and how many of them waited for.
    launched: AtomicU64,
    finished: AtomicU64,
    /// Whether a kernel has begun a call to `exit`, which it does not wait for.
    is_exiting: AtomicBool,
}

/// While this lives, the server answers calls.
pub struct InFlight(Arc<Server>);

impl Server {
    /// For before a launch. The result is dropped once the kernel has ended.
    pub fn expect_calls(self: &Arc<Self>) -> InFlight {
        self.launched.fetch_add(1, SeqCst);
        if self.is_asleep.swap(false, SeqCst) {
            drop(self.ports.lock());
            self.wake.notify_one();
        }
        InFlight(Arc::clone(self))
    }

    fn has_kernels(&self) -> bool {
        self.finished.load(SeqCst) != self.launched.load(SeqCst)
    }

    fn serve(&self, mut heap: Option<Heap>) {
        ferry_device::cores::unbind_thread();
        let mut guard = unpoisoned(self.ports.lock());
        let (mut launched, mut last_kernel, mut last_call) = (0, Instant::now(), Instant::now());
        while let Some(ports) = &mut *guard {
            if ports.answer_each(&|| self.has_kernels(), |call| calls::answer(call, heap.as_mut(), &self.is_exiting)) {
                last_call = Instant::now();
            }
            if std::mem::replace(&mut launched, self.launched.load(SeqCst)) != launched || self.has_kernels() {
                last_kernel = Instant::now();
            }
            if last_kernel.elapsed() > LINGER {
                self.is_asleep.store(true, SeqCst);
                if !self.has_kernels() {
                    guard = unpoisoned(self.wake.wait(guard));
                }
                self.is_asleep.store(false, SeqCst);
            } else if last_call.elapsed() > ALERT {
                guard = unpoisoned(self.wake.wait_timeout(guard, NAP)).0;
            }
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.finished.fetch_add(1, SeqCst);
        if self.0.is_exiting.load(SeqCst) {
            // The program must not go on. The thread keeps the lock until it has ended the process.
            drop(self.0.ports.lock());
        }
    }
}
