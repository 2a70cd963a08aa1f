//! The child. Its first thread only starts the others, and waits for the program's end.

use std::convert::Infallible;
use std::ffi::{OsString, c_int};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use ferry_device::{DeviceError, Result};

use super::ring::{Peer, RingChannel};
use super::{Region, name_of};
use crate::channel::Channel;
use crate::server::{Server, Service};
use crate::{process, wire};

static REGION: OnceLock<&Region> = OnceLock::new();

/// No thread but the first need care whether the program is there.
struct Program;

impl Peer for Program {
    fn is_gone(&self) -> bool {
        false
    }

    fn why_gone(&self) -> DeviceError {
        wire::malformed("a ring's counters ran backwards")
    }
}

/// The `main` of a child. `arguments` start with the library's path. `service` is given the name in
/// [`IsolatedOptions`](super::IsolatedOptions), once ferry's own fault handlers are in place.
pub fn serve_isolated(arguments: &[OsString], service: impl FnOnce(&str) -> Result<Service>) -> ! {
    let Err(error) = serve(arguments, service);
    process::fail(&error)
}

fn serve(arguments: &[OsString], service: impl FnOnce(&str) -> Result<Service>) -> Result<Infallible> {
    // After the library's path and the role, as `ChildLink::command` passes them.
    let [version, service_name, index, program, program_stack] =
        std::array::from_fn(|at| arguments.get(2 + at).and_then(|word| word.to_str()).unwrap_or_default());
    if version != wire::version() {
        let what = format!("the program runs on {version}, and its library is now {}", wire::version());
        return Err(DeviceError::with_help(what, "start the program again"));
    }
    let number = |word: &str| word.parse::<usize>().map_err(wire::malformed);
    let (index, program, program_stack) = (number(index)?, number(program)? as u32, number(program_stack)?);
    close_inherited_files();
    process::leave_addresses_of(program_stack, arguments)?;
    process::set_name(&format!("ferry-device-{index}"));

    let region = process::inherit_shared::<Region>().map_err(|error| DeviceError::new(error.to_string()))?;
    REGION.get_or_init(|| region);
    ring_when_orphaned();
    process::catch_faults(&region.crash_record);
    let server = Server::new(service(service_name)?);
    let is_orphan = || std::os::unix::process::parent_id() != program;
    for (served, rings) in (0..).zip(region.channels.iter().map(Some).chain([None])) {
        let is_wanted = || rings.is_some() && region.opened.load(SeqCst) > served;
        region.doorbell.sleep_until(|| is_wanted() || region.closing.load(SeqCst) != 0 || is_orphan());
        match rings {
            Some(rings) if is_wanted() && !is_orphan() => {
                server.serve(Box::new(RingChannel::for_child(rings, Program)), region.crash_record.activity())?;
            }
            _ => break,
        }
    }
    if !is_orphan() {
        // A destructor that never returns must not keep the child alive either.
        // SAFETY: this only changes the signal that the kernel sends.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        process::finish();
    }
    process::stdio::flush_without_locks();
    if region.announced.load(SeqCst) == 0 {
        let name = name_of(index);
        process::print_message(format_args!(
            "{name} stops: its program, process {program}, was killed or ended abruptly"
        ));
    }
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

/// A pipe that the program closes must not stay open here. Kernels before 5.9 have no `close_range`.
fn close_inherited_files() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors: Vec<c_int> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|&descriptor| descriptor > libc::STDERR_FILENO) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
}

fn ring_when_orphaned() {
    extern "C" fn ring(_: c_int) {
        REGION.get().inspect(|region| region.doorbell.ring());
    }
    // SAFETY: the handler is safe to run at any time, and the set is initialised before it is used.
    unsafe {
        libc::signal(libc::SIGHUP, ring as *const () as usize);
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGHUP);
        // A terminal lets a process outside the foreground group write if it ignores this.
        libc::signal(libc::SIGTTOU, libc::SIG_IGN);
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::pthread_sigmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
    }
}

/// In a child whose back end has a [`Listener`](super::Listener): gives it `note`, waits for the answer, and returns
/// how many bytes of that fitted in `answer`. Any thread may call this, even from a signal handler.
pub fn ask_host(note: &[u8], answer: &mut [u8]) -> usize {
    static IS_BUSY: AtomicBool = AtomicBool::new(false);
    let Some(region) = REGION.get() else { return 0 };
    while IS_BUSY.swap(true, SeqCst) {
        std::thread::yield_now();
    }
    let mut channel = RingChannel::for_child(&region.notes, Program);
    let answered = channel.send(note).and_then(|()| channel.receive_last(answer));
    IS_BUSY.store(false, SeqCst);
    answered.unwrap_or(0)
}
