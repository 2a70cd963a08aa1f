//! How agents reach the command: one message at a time, through shared memory. It works in a process that has closed
//! its descriptors or has none left, and inside a signal handler.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::io::{Error, Result};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use ferry_sys::segment::Segment;

const CAPACITY: usize = 1 << 20;
/// How often a waiting side looks whether there is still a reason to wait.
const PATIENCE: libc::timespec = libc::timespec { tv_sec: 1, tv_nsec: 0 };
/// The states of the letter.
const ANSWERED: u32 = 0;
const POSTED: u32 = 1;
const CLOSED: u32 = 2;

#[repr(C)]
pub struct Mailbox {
    /// Robust, so that a sender which is killed does not keep the others out.
    sender: UnsafeCell<libc::pthread_mutex_t>,
    /// The command's process.
    owner: AtomicU32,
    state: AtomicU32,
    len: AtomicU32,
    letter: UnsafeCell<[u8; CAPACITY]>,
}

// SAFETY: the letter is the command's while it is posted, and otherwise that of the sender who holds the lock.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    /// Returns it with its address, for [`open`](Self::open).
    pub fn create() -> Result<(&'static Self, String)> {
        let segment = Segment::create(size_of::<Self>())?;
        let mailbox = Self::at(segment);
        mailbox.owner.store(std::process::id(), SeqCst);
        // SAFETY: the attributes are initialised before they are used, and nobody else has the mutex yet.
        unsafe {
            let mut attributes = std::mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(mailbox.sender.get(), &attributes);
        }
        Ok((mailbox, format!("{} {}", segment.id, std::process::id())))
    }

    pub fn open(address: &str) -> Result<&'static Self> {
        let elsewhere = || Error::other("it has ended, or runs on another machine");
        let numbers = address.split_once(' ').and_then(|(id, owner)| id.parse().ok().zip(owner.parse().ok()));
        let (id, owner): (_, u32) = numbers.ok_or_else(elsewhere)?;
        let mailbox = Segment::attach(id, size_of::<Self>()).ok().map(Self::at);
        mailbox.filter(|it| it.owner.load(SeqCst) == owner).ok_or_else(elsewhere)
    }

    fn at(segment: Segment) -> &'static Self {
        // SAFETY: the segment is as long as a mailbox and is never unmapped, and any bytes are a valid one.
        unsafe { &*std::ptr::with_exposed_provenance(segment.base) }
    }

    /// Returns the answer, unless the command has gone.
    pub fn send(&self, message: &[u8]) -> Option<Vec<u8>> {
        // SAFETY: `create` has initialised the mutex. What a dead sender has left is dealt with by `exchange`.
        unsafe {
            if libc::pthread_mutex_lock(self.sender.get()) == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(self.sender.get());
            }
            let answer = self.exchange(message);
            libc::pthread_mutex_unlock(self.sender.get());
            answer
        }
    }

    fn exchange(&self, message: &[u8]) -> Option<Vec<u8>> {
        self.await_answer()?;
        self.write(message);
        self.change(ANSWERED, POSTED).then(|| self.await_answer())??;
        Some(self.read())
    }

    fn await_answer(&self) -> Option<()> {
        while self.state.load(SeqCst) == POSTED {
            self.sleep_while(POSTED);
            // SAFETY: signal zero only asks whether the process exists.
            let is_alive = || unsafe { libc::kill(self.owner.load(SeqCst) as i32, 0) } == 0;
            if self.state.load(SeqCst) == POSTED
                && !is_alive()
                && Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
            {
                self.state.store(CLOSED, SeqCst);
            }
        }
        (self.state.load(SeqCst) == ANSWERED).then_some(())
    }

    /// For the command: answers messages until the mailbox is closed.
    pub fn serve(&self, mut answer: impl FnMut(&[u8]) -> Vec<u8>) {
        loop {
            match self.state.load(SeqCst) {
                POSTED => {
                    self.write(&answer(&self.read()));
                    self.change(POSTED, ANSWERED);
                }
                ANSWERED => self.sleep_while(ANSWERED),
                _ => return,
            }
        }
    }

    pub fn close(&self) {
        self.state.store(CLOSED, SeqCst);
        self.wake();
    }

    fn read(&self) -> Vec<u8> {
        let len = (self.len.load(SeqCst) as usize).min(CAPACITY);
        // SAFETY: it is this side's turn with the letter.
        unsafe { std::slice::from_raw_parts(self.letter.get().cast(), len) }.to_vec()
    }

    fn write(&self, bytes: &[u8]) {
        let len = bytes.len().min(CAPACITY);
        // SAFETY: it is this side's turn with the letter, which has room for `len` bytes.
        unsafe { self.letter.get().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len) };
        self.len.store(len as u32, SeqCst);
    }

    fn change(&self, old: u32, new: u32) -> bool {
        self.state.compare_exchange(old, new, SeqCst, SeqCst).inspect(|_| self.wake()).is_ok()
    }

    fn sleep_while(&self, state: u32) {
        // SAFETY: the word and the time limit are valid.
        unsafe { libc::syscall(libc::SYS_futex, self.state.as_ptr(), libc::FUTEX_WAIT, state, &PATIENCE) };
    }

    fn wake(&self) {
        // SAFETY: the word is valid.
        unsafe { libc::syscall(libc::SYS_futex, self.state.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}

#[test]
fn each_sender_gets_its_own_answer_until_the_end() {
    let (mailbox, address) = Mailbox::create().unwrap();
    let server = std::thread::spawn(|| mailbox.serve(|message| message.repeat(2)));
    std::thread::scope(|scope| {
        for sender in 0..4 {
            let own = Mailbox::open(&address).unwrap();
            scope.spawn(move || {
                (0..50).for_each(|turn| assert_eq!(own.send(&[sender, turn]).unwrap()[2..], [sender, turn]))
            });
        }
    });
    mailbox.close();
    server.join().unwrap();
    assert_eq!(mailbox.send(b"late"), None);
    assert!(Mailbox::open(&format!("{address}1")).is_err());
}
