//! The blocks of one device, and whether a kernel could have used each of them since some moment.
//!
//! Time here is an epoch, which counts the device's kernels. A block is out of reach until a kernel is given it, or a
//! block with an attached pointer to it. From then on every kernel may use it, since one may have stored its address.

use std::collections::BTreeMap;
use std::ops::Range;

use ferry_device::DeviceAddr;

use super::Tally;
use super::names::SubjectId;

/// A block that points to more than this many others is taken to be in reach.
const MAX_POINTEES: usize = 1024;

/// Who may use a block. It only ever widens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    #[default]
    Nobody,
    /// A kernel has been given it, it is a global, or it came from `omp_target_alloc`.
    Kernels,
    /// The program has its device address, and may have given that to a library.
    Anyone,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint {
    pub hash: u64,
    /// All zeros. Unrelated data is often equal in that way.
    pub blank: bool,
}

/// A request to check whether a kernel has overwritten what `subject` uploaded.
#[derive(Debug, Clone, Copy)]
pub struct Audit {
    pub device: DeviceAddr,
    pub len: usize,
    pub expected: Fingerprint,
    pub subject: SubjectId,
}

/// An upload that no kernel is known to have used yet.
pub struct Unread {
    pub range: Range<DeviceAddr>,
    pub subject: SubjectId,
    pub cost: Tally,
    pub epoch: u64,
}

#[derive(Default)]
pub struct Block {
    pub len: usize,
    pub subject: SubjectId,
    /// Tells the block from others that have had its address.
    pub serial: u64,
    pub is_global: bool,
    /// The epoch in which it was made.
    pub born: u64,
    /// The runtime's time for making it.
    pub nanos: u64,
    pub reach: Reach,
    /// Addresses in the blocks that its attached pointers lead to. They come into reach with it.
    pointees: Vec<DeviceAddr>,
    /// Counts the copies into it.
    pub writes: u64,
    pub unread: Vec<Unread>,
    pub audit: Option<Audit>,
}

impl Block {
    pub fn used_since(&self, then: u64, now: u64) -> bool {
        match self.reach {
            Reach::Nobody => false,
            Reach::Kernels => now > then,
            Reach::Anyone => true,
        }
    }
}

#[derive(Default)]
pub struct Memory {
    /// The device's name, which is empty if it was never used.
    pub name: String,
    pub blocks: BTreeMap<DeviceAddr, Block>,
    pub epoch: u64,
    pub peak: usize,
    held: usize,
    serials: u64,
}

impl Memory {
    /// A block that is there already stays as it is: another thread may have told of it first.
    pub fn add(&mut self, address: DeviceAddr, len: usize, subject: SubjectId) -> &mut Block {
        self.blocks.entry(address).or_insert_with(|| {
            self.held += len;
            self.peak = self.peak.max(self.held);
            self.serials += 1;
            Block { len, subject, serial: self.serials, born: self.epoch, ..Block::default() }
        })
    }

    pub fn remove(&mut self, address: DeviceAddr) -> Option<Block> {
        self.blocks.remove(&address).inspect(|block| self.held -= block.len)
    }

    pub fn holding(&mut self, address: DeviceAddr) -> Option<&mut Block> {
        let (&begin, block) = self.blocks.range_mut(..=address).next_back()?;
        (address.since(begin) < block.len).then_some(block)
    }

    /// Widens the reach of the block that holds `address`, and of all that its attached pointers lead to.
    pub fn widen_reach(&mut self, address: DeviceAddr, reach: Reach) {
        let (mut next, mut pending) = (Some(address), Vec::new());
        while let Some(address) = next {
            if let Some(block) = self.holding(address).filter(|block| block.reach < reach) {
                block.reach = reach;
                pending.extend_from_slice(&block.pointees);
            }
            next = pending.pop();
        }
    }

    /// A pointer in the block of `holder` now leads to the block of `pointee`.
    pub fn attach(&mut self, holder: DeviceAddr, pointee: DeviceAddr) {
        let reach = match self.holding(holder) {
            Some(block) if block.pointees.len() < MAX_POINTEES => {
                if !block.pointees.contains(&pointee) {
                    block.pointees.push(pointee);
                }
                block.reach
            }
            Some(block) => block.reach.max(Reach::Kernels),
            None => Reach::Kernels,
        };
        self.widen_reach(pointee, reach);
    }

    /// A routine has read device memory. A library may have computed that from any block whose address it can have.
    pub fn read_by_routine(&mut self, address: DeviceAddr) {
        self.widen_reach(address, Reach::Kernels);
        self.epoch += 1;
    }
}

#[test]
fn reach_follows_attached_pointers_in_either_order_and_around_cycles() {
    let mut memory = Memory::default();
    let blocks @ [root, child, grandchild, late, apart] = [100, 200, 300, 400, 500].map(DeviceAddr);
    blocks.iter().for_each(|&address| _ = memory.add(address, 100, 0));
    for (holder, pointee) in [(child, grandchild + 8), (root + 16, child), (grandchild, root), (apart, root)] {
        memory.attach(holder, pointee);
    }
    let in_reach = |memory: &Memory| blocks.map(|address| memory.blocks[&address].reach == Reach::Kernels);
    assert_eq!(in_reach(&memory), [false; 5]);
    memory.widen_reach(root, Reach::Kernels);
    memory.attach(child, late);
    assert_eq!(in_reach(&memory), [true, true, true, true, false]);
}
