//! The tree's nodes, and the vectors that hold them.

use ferry_model::{HostAddr, HostRange};

pub const FAN: usize = 32;
pub const NONE: u32 = u32::MAX;

#[derive(Clone)]
pub struct Node<T> {
    /// In a leaf, the ends of its ranges. In a branch, an upper bound on the ends under each child but the last.
    pub keys: [usize; FAN],
    pub values: [T; FAN],
    pub len: usize,
}

impl<T: Copy + Default> Node<T> {
    pub fn new() -> Self {
        Self { keys: [usize::MAX; FAN], values: [T::default(); FAN], len: 0 }
    }

    /// The number of keys below `key`.
    #[inline(always)]
    pub fn rank(&self, key: usize) -> usize {
        let below = |index: usize| usize::from(self.keys[index % FAN] < key);
        let group = 8 * (below(7) + below(15) + below(23));
        group + (0..8).map(|offset| below(group + offset)).sum::<usize>()
    }

    #[inline]
    pub fn insert(&mut self, at: usize, key: usize, value: T) {
        if at < self.len {
            self.keys.copy_within(at..self.len, at + 1);
            self.values.copy_within(at..self.len, at + 1);
        }
        (self.keys[at], self.values[at]) = (key, value);
        self.len += 1;
    }

    #[inline]
    pub fn remove(&mut self, at: usize) {
        self.len -= 1;
        if at < self.len {
            self.keys.copy_within(at + 1..=self.len, at);
            self.values.copy_within(at + 1..=self.len, at);
        }
        self.keys[self.len] = usize::MAX;
    }

    /// Inserts into a full node, and returns its new right neighbour. Rising keys leave full nodes behind.
    pub fn split(&mut self, at: usize, key: usize, value: T) -> Self {
        let keep = if at >= FAN - 1 { FAN - 1 } else { FAN / 2 };
        let mut right = Self::new();
        right.append(&self.keys[keep..], &self.values[keep..]);
        self.keys[keep..].fill(usize::MAX);
        self.len = keep;
        match at.checked_sub(keep) {
            Some(at) => right.insert(at, key, value),
            None => self.insert(at, key, value),
        }
        right
    }

    pub fn append(&mut self, keys: &[usize], values: &[T]) {
        self.keys[self.len..][..keys.len()].copy_from_slice(keys);
        self.values[self.len..][..keys.len()].copy_from_slice(values);
        self.len += keys.len();
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub struct Slot<V> {
    pub begin: HostAddr,
    pub value: V,
}

pub struct Leaf<V> {
    pub node: Node<Slot<V>>,
    pub previous: u32,
    pub next: u32,
}

impl<V: Copy> Leaf<V> {
    /// Whether `key` belongs here, as far as the leaf itself can tell. A vacant leaf is empty.
    #[inline(always)]
    pub fn surely_covers(&self, key: usize) -> bool {
        let Node { keys, len, .. } = &self.node;
        *len != 0 && (keys[0] <= key || self.previous == NONE) && (key <= keys[(len - 1) % FAN] || self.next == NONE)
    }

    #[inline(always)]
    pub fn entry(&self, at: usize) -> (HostRange, V) {
        let Slot { begin, value } = self.node.values[at % FAN];
        (HostRange { begin, end: HostAddr(self.node.keys[at % FAN]) }, value)
    }
}

/// Nodes by number. A vacant one is reused before the vector grows.
pub struct Arena<T> {
    pub nodes: Vec<T>,
    pub vacant: Vec<u32>,
}

impl<T> Arena<T> {
    pub fn add(&mut self, node: T) -> u32 {
        let Some(id) = self.vacant.pop() else {
            self.nodes.push(node);
            return self.nodes.len() as u32 - 1;
        };
        self[id] = node;
        id
    }
}

impl<T> std::ops::Index<u32> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: u32) -> &T {
        &self.nodes[id as usize]
    }
}

impl<T> std::ops::IndexMut<u32> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, id: u32) -> &mut T {
        &mut self.nodes[id as usize]
    }
}
