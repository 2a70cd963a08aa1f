//! The state of the program's agent, behind one lock.
//!
//! The lock is only ever held on a stack that is never guarded, with the key open and other signals blocked. So its
//! holder cannot be interrupted by anything that would want the lock again.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use ferry_check_wire::{HostCall, Message, Reply, Span};

use super::actions::NEVER_BLOCKED;
use crate::heap::Storage;
use crate::host::{Guards, Host, Tools, Verdict};
use crate::platform::context::Context;
use crate::platform::memory::MemoryMap;
use crate::platform::thread::{self, KeptErrno, Thread};
use crate::platform::{keys, signal, stack};
use crate::reporter::{self, Reporter};
use crate::x86::decode::{Disassembler, Fault};

const NO_DIVERSION: &str =
    "this kernel cannot divert system calls (Linux 5.11 can), so the host's reads were not checked";
const OUT_OF_AREAS: &str = "a process has run out of memory areas, and was no longer checked; raise vm.max_map_count";

static ENGINE: Mutex<Option<Engine>> = Mutex::new(None);
static IS_ACTIVE: AtomicBool = AtomicBool::new(false);
/// Whether the process has device memory. Until then nothing is guarded.
static IN_USE: AtomicBool = AtomicBool::new(false);

pub struct Engine {
    pub tools: Tools,
    /// It is made on first use, so that a process which forks before it offloads is checked in both halves.
    host: Option<Box<Host>>,
    devices: usize,
    exempt: Vec<Span>,
    diverts_system_calls: bool,
}

pub fn is_active() -> bool {
    IS_ACTIVE.load(Relaxed)
}

pub fn is_in_use() -> bool {
    IN_USE.load(Relaxed)
}

pub fn create(devices: usize, map: MemoryMap) {
    let (guards, disassembler) = (Guards::new(map.executable_stack), Disassembler::new(map.system_code));
    let tools = Tools { guards, reporter: Reporter::default(), disassembler, runtime_code: map.runtime_code };
    let engine = Engine { tools, host: None, devices, exempt: Vec::new(), diverts_system_calls: false };
    *ENGINE.lock().unwrap_or_else(PoisonError::into_inner) = Some(engine);
    IS_ACTIVE.store(true, Relaxed);
}

/// In the child of a fork: goes on only if the parent has left it nothing half done and nothing shared.
pub fn after_fork() {
    if is_active() && (is_in_use() || ENGINE.try_lock().is_err()) {
        IS_ACTIVE.store(false, Relaxed);
        keys::set_open(true);
    } else if is_active() {
        Thread::current().is_adopted.set(false);
        run(|engine| engine.tools.guards.close_windows());
    }
}

/// From now on the calling thread faults on guarded pages, and its system calls are diverted.
pub fn adopt() {
    if !Thread::current().is_adopted.replace(true) {
        thread::install_handler_stack();
        signal::block(libc::SIG_UNBLOCK, NEVER_BLOCKED);
        let is_diverted = thread::divert_system_calls();
        run(|engine| engine.adopt(is_diverted));
        keys::set_open(false);
    }
}

/// Runs `body` in the engine, from ordinary code.
pub fn run<T>(body: impl FnOnce(&mut Engine) -> T) -> T {
    adopt();
    let (_errno, was_open) = (KeptErrno::new(), keys::set_open(true));
    let result = stack::on_handler_stack(|| {
        let blocked = signal::block(libc::SIG_SETMASK, !NEVER_BLOCKED);
        let result = in_handler(body);
        signal::block(libc::SIG_SETMASK, blocked);
        result
    });
    keys::set_open(was_open);
    result
}

pub fn in_handler<T>(body: impl FnOnce(&mut Engine) -> T) -> T {
    let thread = Thread::current();
    thread.in_engine.set(true);
    let diverted = thread.diverts_system_calls.replace(false);
    let mut guard = ENGINE.lock().unwrap_or_else(PoisonError::into_inner);
    let engine = guard.as_mut().expect("handlers are installed after the engine is made");
    let result = body(engine);
    if engine.tools.guards.is_out_of_areas() {
        engine.tools.reporter.unchecked(OUT_OF_AREAS);
    }
    engine.tools.guards.restore(thread.opened_by_engine.take());
    drop(guard);
    thread.diverts_system_calls.set(diverted);
    thread.in_engine.set(false);
    result
}

impl Engine {
    pub fn host(&mut self) -> Option<(&mut Host, &mut Tools)> {
        Some((self.host.as_mut()?, &mut self.tools))
    }

    pub fn answer(&mut self, call: HostCall, storage: Storage) -> Reply {
        let host = match &mut self.host {
            Some(host) => host,
            None if matches!(call, HostCall::Deferred(_) | HostCall::Abandoned(_) | HostCall::Waiting) => {
                return Reply::Done;
            }
            None => match Host::new(self.devices, &self.exempt, self.diverts_system_calls) {
                Ok(host) => {
                    IN_USE.store(true, Relaxed);
                    reporter::tell(&Message::Checking);
                    if !self.diverts_system_calls {
                        self.tools.reporter.unchecked(NO_DIVERSION);
                    }
                    self.host.insert(Box::new(host))
                }
                Err(error) => {
                    let help = "it needs 2 TiB of addresses and of System V memory; see `ulimit -v` and kernel.shmmax";
                    return Reply::Refused(format!("the checker cannot make device memory: {error}; {help}"));
                }
            },
        };
        host.answer(&mut self.tools, call, storage)
    }

    /// Takes note of the calling thread. `is_diverted` says whether its system calls raise `SIGSYS`.
    pub fn adopt(&mut self, is_diverted: bool) {
        self.diverts_system_calls = is_diverted;
        for span in Thread::current().exempt_memory() {
            match &mut self.host {
                Some(host) => host.exempt_from_guards(&mut self.tools, span),
                None if self.exempt.contains(&span) => {}
                None => self.exempt.push(span),
            }
        }
    }

    /// Says whether the fault was the checker's business.
    pub fn fault(&mut self, context: &mut Context, address: usize) -> bool {
        match self.host().map_or(Verdict::NotOurs, |(host, tools)| host.fault(tools, context, address)) {
            Verdict::Retry => {}
            Verdict::Step(fault) => self.step(context, &fault),
            Verdict::NotOurs => return false,
        }
        true
    }

    fn step(&mut self, context: &mut Context, fault: &Fault) {
        let guards = &mut self.tools.guards;
        for (page, writes) in fault.pages().into_iter().filter(|_| keys::key().is_none()) {
            if writes { guards.open_window(page) } else { guards.open_window_to_read(page) }
        }
        if fault.repeat(context) {
            return guards.close_windows();
        }
        context.set_key_open(true);
        context.set_stepping(true);
    }
}
