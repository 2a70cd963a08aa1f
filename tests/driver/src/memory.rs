//! One address space for all GPUs and the host. Device addresses lie in a reservation that faults when the host
//! touches it, and their bytes lie elsewhere. No device address is used twice, so a stale one never works.

use std::collections::{BTreeMap, HashSet};

use crate::error::{OUT_OF_MEMORY, Result, misuse};

/// The memory of each GPU.
pub const CAPACITY: usize = 4 << 30;
const RESERVED: usize = 1 << 42;
/// New memory is not zero. The rest of a larger block is, so that it costs nothing until it is used.
const POISONED: usize = 1 << 20;
pub const POISON: u8 = 0xa5;
const PAGE: usize = 2 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device(usize),
    Pinned,
    Registered,
    Managed,
}

struct Block {
    kind: Kind,
    len: usize,
    /// Empty for registered memory, which is the program's own.
    storage: Vec<u8>,
}

pub struct Memory {
    blocks: BTreeMap<u64, Block>,
    reservation: std::ops::Range<u64>,
    next: u64,
    /// The first GPU of each pair may use the memory of the second.
    pub peers: HashSet<(usize, usize)>,
}

fn poisoned(len: usize) -> Vec<u8> {
    let mut storage = vec![0; len];
    storage[..len.min(POISONED)].fill(POISON);
    storage
}

impl Memory {
    pub fn new() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping disturbs nothing.
        let first = unsafe { libc::mmap(std::ptr::null_mut(), RESERVED, libc::PROT_NONE, flags, -1, 0) };
        assert!(first != libc::MAP_FAILED, "there is no room for device addresses");
        let next = first as u64;
        Self { blocks: BTreeMap::new(), reservation: next..next + RESERVED as u64, next, peers: HashSet::new() }
    }

    pub fn available(&self, gpu: usize) -> usize {
        CAPACITY - self.blocks.values().filter(|it| it.kind == Kind::Device(gpu)).map(|it| it.len).sum::<usize>()
    }

    /// Blocks touch each other, and small ones have no more than the alignment that the driver promises.
    pub fn allocate(&mut self, gpu: usize, len: usize) -> Result<u64> {
        let address = self.next.next_multiple_of(if len >= 1 << 20 { PAGE as u64 } else { 256 });
        if len > self.available(gpu) || address + len as u64 > self.reservation.end {
            return Err(OUT_OF_MEMORY);
        }
        self.next = address + len.max(1) as u64;
        self.blocks.insert(address, Block { kind: Kind::Device(gpu), len, storage: poisoned(len) });
        Ok(address)
    }

    pub fn allocate_host(&mut self, kind: Kind, len: usize, zeroed: bool) -> Result<u64> {
        if len > CAPACITY {
            return Err(OUT_OF_MEMORY);
        }
        let mut storage = if zeroed { vec![0; len + 256] } else { poisoned(len + 256) };
        let address = (storage.as_mut_ptr() as u64).next_multiple_of(256);
        self.blocks.insert(address, Block { kind, len, storage });
        Ok(address)
    }

    /// False if a part of the range is known already.
    pub fn register(&mut self, address: u64, len: usize) -> bool {
        let before = self.blocks.range(..address + len as u64).next_back();
        let free = before.is_none_or(|(begin, block)| begin + block.len as u64 <= address);
        if free {
            self.blocks.insert(address, Block { kind: Kind::Registered, len, storage: Vec::new() });
        }
        free
    }

    /// Returns the block's length.
    pub fn release(&mut self, address: u64, is_expected: impl Fn(Kind) -> bool) -> usize {
        let block = self.blocks.remove(&address).filter(|block| is_expected(block.kind));
        block.unwrap_or_else(|| misuse!("{address:#x} is not the start of a live block of this kind")).len
    }

    pub fn kind_of(&self, address: u64) -> Option<Kind> {
        let (begin, block) = self.blocks.range(..=address).next_back()?;
        (address - begin < block.len as u64).then_some(block.kind)
    }

    /// Whether the range overlaps registered memory without lying in one block of it.
    pub fn is_partly_pinned(&self, address: u64, len: usize) -> bool {
        let end = address + len as u64;
        self.blocks.range(..end).next_back().is_some_and(|(&begin, block)| {
            let block_end = begin + block.len as u64;
            block.kind == Kind::Registered && address < block_end && (address < begin || block_end < end)
        })
    }

    pub fn is_device_address(&self, address: u64) -> bool {
        self.reservation.contains(&address)
    }

    /// The bytes at `address`, if they lie in one block.
    fn within_block(&mut self, address: u64, len: usize) -> Option<(Kind, &mut [u8])> {
        let (begin, block) = self.blocks.range_mut(..=address).next_back()?;
        let offset = (address - begin) as usize;
        (offset.checked_add(len)? <= block.len).then(|| match block.kind {
            Kind::Device(_) => (block.kind, &mut block.storage[offset..offset + len]),
            // SAFETY: host memory stays valid for as long as it is registered or allocated.
            kind => (kind, unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }),
        })
    }

    /// The bytes at `address`, if a kernel on `gpu` may use them.
    pub fn for_kernel(&mut self, gpu: usize, address: u64, len: usize) -> Option<&mut [u8]> {
        match self.kind_of(address)? {
            Kind::Device(owner) if owner != gpu && !self.peers.contains(&(gpu, owner)) => None,
            _ => Some(self.within_block(address, len)?.1),
        }
    }

    /// Where one end of a copy lies. It may not leave its block, and only a host end may be pageable.
    pub fn for_copy(&mut self, end: End, len: usize) -> *mut u8 {
        let (End::Host(address) | End::Device(address)) = end;
        let pageable = self.kind_of(address).is_none() && !self.is_device_address(address);
        match (end, self.within_block(address, len)) {
            (End::Host(_), Some((Kind::Device(_), _))) => misuse!("{address:#x} is given as a host address"),
            (_, Some((_, bytes))) => bytes.as_mut_ptr(),
            (End::Host(1..), None) if pageable => address as *mut u8,
            _ => misuse!("the {len} bytes at {address:#x} do not lie in one live block"),
        }
    }
}

/// An address, and what the caller says that it is.
#[derive(Clone, Copy)]
pub enum End {
    Host(u64),
    Device(u64),
}
