//! The memory through which warps call the host.
//!
//! A warp takes a port, and writes its opcode and its active lanes there. Then the two sides take turns with the port's
//! packets, one for each lane. Each has a flag that it flips to end its turn, and it is the host's while they differ.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ferry_model::HostAddr;

use super::client::Client;

/// The most that every client has locks for. A warp that finds no port free waits for one.
const PORTS: usize = 4096;
const LANES: usize = 32;
pub const LEN: usize = size_of::<Memory>();

/// The opcodes of the C library count from this.
pub const C_LIBRARY: u32 = (b'c' as u32) << 24;

pub type Packet = [u64; 8];

#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    lanes: u64,
    opcode: u32,
}

#[repr(C)]
struct Memory {
    doorbell: UnsafeCell<[u64; 8]>,
    host_flags: [AtomicU32; PORTS],
    gpu_flags: [AtomicU32; PORTS],
    headers: [UnsafeCell<Header>; PORTS],
    packets: [UnsafeCell<[Packet; LANES]>; PORTS],
}

pub struct Ports {
    memory: HostAddr,
    client: Client,
}

impl Ports {
    /// # Safety
    /// `memory` must have [`LEN`] aligned bytes that only the result and its client use.
    pub unsafe fn new(memory: HostAddr, client: Client) -> Self {
        // SAFETY: the packets come last.
        unsafe { memory.as_ptr::<u8>().write_bytes(0, std::mem::offset_of!(Memory, packets)) };
        Self { memory, client }
    }

    fn memory(&self) -> &Memory {
        // SAFETY: it outlives `self`, and all that the GPU changes is atomic or in a cell.
        unsafe { &*self.memory.as_ptr() }
    }

    pub fn client_words(&self) -> Vec<u64> {
        let Memory { doorbell, host_flags, gpu_flags, headers, packets } = self.memory();
        let doorbell = (self.client == Client::Llvm23).then(|| HostAddr::of(doorbell));
        let parts = [HostAddr::of(host_flags), HostAddr::of(gpu_flags), HostAddr::of(headers), HostAddr::of(packets)];
        [PORTS as u64].into_iter().chain(doorbell.into_iter().chain(parts).map(|part| part.0 as u64)).collect()
    }

    /// Answers the calls that are waiting, and says whether there were any. A call is given up when `has_kernels` says
    /// that nobody is left to go on with it, as after a fault.
    pub fn answer_each(
        &mut self,
        has_kernels: &dyn Fn() -> bool,
        mut answer: impl FnMut(&mut Call<'_>) -> Option<()>,
    ) -> bool {
        let Memory { host_flags, gpu_flags, headers, packets, .. } = self.memory();
        let mut any = false;
        for (port, (ours, theirs)) in host_flags.iter().zip(gpu_flags).enumerate() {
            if ours.load(Relaxed) == theirs.load(Acquire) {
                continue;
            }
            // SAFETY: it is the host's turn.
            let Header { lanes, opcode } = unsafe { *headers[port].get() };
            let opcode = match self.client {
                Client::Llvm19 => C_LIBRARY | (opcode & 0xffff),
                _ => opcode,
            };
            let (lanes, packets) = (lanes as u32, &packets[port]);
            let mut call = Call { opcode, lanes, ours, theirs, packets, has_received: false, has_kernels };
            if answer(&mut call).is_some() && call.has_received {
                call.end_turn();
            }
            any = true;
        }
        any
    }
}

/// One warp's call. Values are listed by active lane, and `None` means that the kernel has died.
pub struct Call<'a> {
    pub opcode: u32,
    lanes: u32,
    ours: &'a AtomicU32,
    theirs: &'a AtomicU32,
    packets: &'a UnsafeCell<[Packet; LANES]>,
    /// Whether the packets have been read, and the warp not yet told.
    has_received: bool,
    has_kernels: &'a dyn Fn() -> bool,
}

impl Call<'_> {
    pub fn lane_count(&self) -> usize {
        self.lanes.count_ones() as usize
    }

    fn end_turn(&mut self) {
        self.ours.store(self.ours.load(Relaxed) ^ 1, Release);
        self.has_received = false;
    }

    /// Waits for the host's turn.
    fn packets(&mut self) -> Option<impl Iterator<Item = &mut Packet>> {
        loop {
            // Asked first, since a kernel may end right after its turn.
            let is_alive = (self.has_kernels)();
            if self.ours.load(Relaxed) != self.theirs.load(Acquire) {
                break;
            }
            is_alive.then(std::thread::yield_now)?;
        }
        // SAFETY: it is the host's turn, and `end_turn` cannot be called while the packets are borrowed.
        let (packets, lanes) = (unsafe { &mut *self.packets.get() }, self.lanes);
        Some(packets.iter_mut().enumerate().filter(move |(lane, _)| lanes >> lane & 1 == 1).map(|(_, packet)| packet))
    }

    pub fn receive(&mut self) -> Option<Vec<Packet>> {
        if self.has_received {
            self.end_turn();
        }
        let packets = self.packets()?.map(|packet| *packet).collect();
        self.has_received = true;
        Some(packets)
    }

    /// Sends the first two words of each lane's packet.
    pub fn send(&mut self, words: impl IntoIterator<Item = [u64; 2]>) -> Option<()> {
        self.packets()?.zip(words).for_each(|(packet, words)| packet[..2].copy_from_slice(&words));
        self.end_turn();
        Some(())
    }

    /// The counterpart of [`receive_bytes`](Self::receive_bytes).
    pub fn send_bytes(&mut self, strings: &[Vec<u8>]) -> Option<()> {
        let framed = Vec::from_iter(strings.iter().map(|it| [&it.len().to_le_bytes(), &it[..]].concat()));
        for start in (0..framed.iter().map(Vec::len).max()?).step_by(size_of::<Packet>()) {
            for (packet, string) in self.packets()?.zip(&framed) {
                let mut bytes = string.get(start..).unwrap_or_default().iter().copied();
                *packet =
                    std::array::from_fn(|_| u64::from_le_bytes(std::array::from_fn(|_| bytes.next().unwrap_or(0))));
            }
            self.end_turn();
        }
        Some(())
    }

    /// Each string comes after a word with its length, and the turns go on until the longest is done.
    pub fn receive_bytes(&mut self) -> Option<Vec<Vec<u8>>> {
        let bytes = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        let mut strings = Vec::from_iter(self.receive()?.iter().map(|it| (it[0] as usize, bytes(&it[1..]))));
        while strings.iter().any(|(len, string)| string.len() < *len) {
            strings.iter_mut().zip(self.receive()?).for_each(|((_, string), packet)| string.extend(bytes(&packet)));
        }
        strings.iter_mut().for_each(|(len, string)| string.truncate(*len));
        Some(strings.into_iter().map(|(_, string)| string).collect())
    }
}
