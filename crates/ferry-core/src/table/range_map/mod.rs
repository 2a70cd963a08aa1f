//! Disjoint host ranges in a B+ tree, keyed by their ends.
//!
//! The first range that ends above an address is the only one that can hold it, so one descent answers every
//! question. Nodes live in two vectors and are reused, so a table of steady size never allocates, which the standard
//! `BTreeMap` cannot promise. Unused keys are `usize::MAX`, which lets a search run without branches.
//!
//! A construct looks a range up and then adds or removes it, and a mapper visits neighbours. A [`Cursor`] lets the later
//! steps skip the descent.

mod node;
#[cfg(test)]
mod tests;

use ferry_model::{HostAddr, HostRange};
use node::{Arena, FAN, Leaf, NONE, Node, Slot};

/// The leaf in which a search last ended. It is only a hint, so any value will do.
#[derive(Clone, Copy, Default)]
pub struct Cursor(u32);

pub struct RangeMap<V> {
    leaves: Arena<Leaf<V>>,
    branches: Arena<Node<u32>>,
    root: u32,
    /// The number of branch levels.
    height: u32,
}

impl<V: Copy + Default> Default for RangeMap<V> {
    fn default() -> Self {
        let leaf = Leaf { node: Node::new(), previous: NONE, next: NONE };
        Self {
            leaves: Arena { nodes: vec![leaf], vacant: Vec::new() },
            branches: Arena { nodes: Vec::new(), vacant: Vec::new() },
            root: 0,
            height: 0,
        }
    }
}

impl<V: Copy + Default> RangeMap<V> {
    /// The leaf that `key` belongs in.
    #[inline(always)]
    fn leaf_of(&self, key: usize, cursor: &mut Cursor) -> u32 {
        if self.height == 0 {
            return self.root;
        }
        if !self.leaves.nodes.get(cursor.0 as usize).is_some_and(|leaf| leaf.surely_covers(key)) {
            cursor.0 = self.descend(key);
        }
        cursor.0
    }

    #[inline(always)]
    fn descend(&self, key: usize) -> u32 {
        let mut id = self.root;
        for depth in 0..self.height {
            let branch = &self.branches[id];
            if depth > 1 {
                prefetch(branch);
            }
            id = branch.values[branch.rank(key) % FAN];
        }
        if self.height > 1 {
            prefetch(&self.leaves[id]);
        }
        id
    }

    /// Where the first range that ends above `address` is, which may be just past the leaf's last.
    #[inline(always)]
    fn seek(&self, address: HostAddr) -> (&Leaf<V>, usize) {
        let key = address.0.saturating_add(1);
        let leaf = &self.leaves[self.descend(key)];
        (leaf, leaf.node.rank(key))
    }

    /// The first range that ends above `address`.
    #[inline(always)]
    pub fn first_above(&self, address: HostAddr, cursor: &mut Cursor) -> Option<(HostRange, V)> {
        let key = address.0.saturating_add(1);
        let leaf = &self.leaves[self.leaf_of(key, cursor)];
        match leaf.node.rank(key) {
            at if at < leaf.node.len => Some(leaf.entry(at)),
            _ => self.leaves.nodes.get(leaf.next as usize).map(|next| next.entry(0)),
        }
    }

    /// The ranges that end above `address`, in rising order.
    #[inline(always)]
    pub fn from(&self, address: HostAddr) -> impl Iterator<Item = (HostRange, V)> {
        let (mut leaf, mut at) = self.seek(address);
        std::iter::from_fn(move || {
            if at >= leaf.node.len {
                (leaf, at) = (self.leaves.nodes.get(leaf.next as usize)?, 0);
            }
            at += 1;
            Some(leaf.entry(at - 1))
        })
    }

    /// The ranges that end at or below `address`, in falling order.
    pub fn below(&self, address: HostAddr) -> impl Iterator<Item = (HostRange, V)> {
        let (mut leaf, mut at) = self.seek(address);
        std::iter::from_fn(move || {
            if at == 0 {
                leaf = self.leaves.nodes.get(leaf.previous as usize)?;
                at = leaf.node.len;
            }
            at -= 1;
            Some(leaf.entry(at))
        })
    }

    /// The ranges that share a byte with `range`, which must not be empty.
    #[inline(always)]
    pub fn overlapping(&self, range: HostRange) -> impl Iterator<Item = (HostRange, V)> {
        self.from(range.begin).take_while(move |(found, _)| found.begin < range.end)
    }

    /// `range` must not be empty, and must overlap no other.
    #[inline]
    pub fn insert(&mut self, range: HostRange, value: V, cursor: &mut Cursor) {
        let (key, slot) = (range.end.0, Slot { begin: range.begin, value });
        let leaf = self.leaf_of(key, cursor);
        match &mut self.leaves[leaf].node {
            node if node.len < FAN => node.insert(node.rank(key), key, slot),
            _ => self.insert_and_split(key, slot),
        }
    }

    #[inline(never)]
    fn insert_and_split(&mut self, key: usize, slot: Slot<V>) {
        if let Some((bound, right)) = self.insert_under(self.root, self.height, key, slot) {
            let mut root = Node::new();
            root.append(&[bound, usize::MAX], &[self.root, right]);
            self.root = self.branches.add(root);
            self.height += 1;
        }
    }

    /// If the node had to split, returns the bound of its left half and the id of its right half.
    fn insert_under(&mut self, id: u32, height: u32, key: usize, slot: Slot<V>) -> Option<(usize, u32)> {
        if height == 0 {
            return Some(self.split_leaf(id, key, slot));
        }
        let at = self.branches[id].rank(key);
        let left = self.branches[id].values[at];
        let (bound, right) = self.insert_under(left, height - 1, key, slot)?;
        let branch = &mut self.branches[id];
        branch.values[at] = right;
        if branch.len < FAN {
            branch.insert(at, bound, left);
            return None;
        }
        let right = branch.split(at, bound, left);
        let bound = std::mem::replace(&mut branch.keys[branch.len - 1], usize::MAX);
        Some((bound, self.branches.add(right)))
    }

    fn split_leaf(&mut self, id: u32, key: usize, slot: Slot<V>) -> (usize, u32) {
        let leaf = &mut self.leaves[id];
        let right = Leaf { node: leaf.node.split(leaf.node.rank(key), key, slot), previous: id, next: leaf.next };
        let (bound, next) = (leaf.node.keys[leaf.node.len - 1], leaf.next);
        let right = self.leaves.add(right);
        self.link(id, right);
        self.link(right, next);
        (bound, right)
    }

    fn link(&mut self, left: u32, right: u32) {
        if left != NONE {
            self.leaves[left].next = right;
        }
        if right != NONE {
            self.leaves[right].previous = left;
        }
    }

    /// `range` must be in the map.
    #[inline]
    pub fn remove(&mut self, range: HostRange, cursor: &mut Cursor) {
        let (key, leaf) = (range.end.0, self.leaf_of(range.end.0, cursor));
        let node = &mut self.leaves[leaf].node;
        debug_assert_eq!(node.keys[node.rank(key)], key);
        node.remove(node.rank(key));
        if node.len < FAN / 4 && self.height > 0 {
            self.rebalance(key);
        }
    }

    /// Removes the first `count` ranges that end above `address`.
    #[inline(never)]
    pub fn remove_from(&mut self, address: HostAddr, count: u32) {
        let (mut address, cursor) = (address, &mut Cursor::default());
        for _ in 0..count {
            let Some((range, _)) = self.first_above(address, cursor) else { return };
            self.remove(range, cursor);
            address = range.end;
        }
    }

    /// Joins or drops the nodes on the way to `key`, whose leaf has become thin.
    #[inline(never)]
    fn rebalance(&mut self, key: usize) {
        self.rebalance_under(self.root, self.height, key);
        while self.height > 0 && self.branches[self.root].len == 1 {
            self.branches.vacant.push(self.root);
            self.root = self.branches[self.root].values[0];
            self.height -= 1;
        }
    }

    /// Returns the node's new length.
    fn rebalance_under(&mut self, id: u32, height: u32, key: usize) -> usize {
        if height == 0 {
            return self.leaves[id].node.len;
        }
        let at = self.branches[id].rank(key);
        match self.rebalance_under(self.branches[id].values[at], height - 1, key) {
            0 => self.drop_child(id, height, at),
            len if len < FAN / 4 && height == 1 && self.branches[id].len > 1 => self.join_leaves(id, at.max(1)),
            _ => {}
        }
        self.branches[id].len
    }

    /// Empties the leaf at `right` into the one before it, if that leaves room to spare.
    fn join_leaves(&mut self, parent: u32, right: usize) {
        let branch = &mut self.branches[parent];
        let ids = [branch.values[right - 1], branch.values[right]].map(|id| id as usize);
        let [into, from] = self.leaves.nodes.get_disjoint_mut(ids).expect("two leaves").map(|leaf| &mut leaf.node);
        if into.len + from.len <= 3 * FAN / 4 {
            into.append(&from.keys[..from.len], &from.values[..from.len]);
            branch.keys[right - 1] = branch.keys[right];
            self.drop_child(parent, 1, right);
        }
    }

    fn drop_child(&mut self, parent: u32, height: u32, at: usize) {
        let branch = &mut self.branches[parent];
        let child = branch.values[at];
        branch.remove(at);
        if let Some(last) = branch.len.checked_sub(1) {
            branch.keys[last] = usize::MAX;
        }
        if height == 1 {
            self.link(self.leaves[child].previous, self.leaves[child].next);
            self.leaves[child].node.len = 0;
            self.leaves.vacant.push(child);
        } else {
            self.branches.vacant.push(child);
        }
    }
}

/// A node two levels down is seldom cached, and its lines would otherwise be missed one after another.
#[inline(always)]
fn prefetch<T>(node: &T) {
    (0..=size_of::<T>()).step_by(64).for_each(|offset| (HostAddr::of(node) + offset).prefetch());
}
