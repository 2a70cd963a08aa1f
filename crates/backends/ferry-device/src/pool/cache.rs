//! Device allocations that nothing uses, kept for the next request of about their size.

use std::collections::VecDeque;

use super::classes;

#[derive(Clone, Copy)]
struct Idle {
    slab: u32,
    len: usize,
    since: u64,
}

#[derive(Default)]
pub struct Cache {
    by_class: Vec<VecDeque<Idle>>,
    clock: u64,
    pub bytes: usize,
}

impl Cache {
    pub fn put(&mut self, slab: u32, len: usize) {
        if self.by_class.is_empty() {
            self.by_class.resize(classes::COUNT, VecDeque::new());
        }
        self.clock += 1;
        self.bytes += len;
        self.by_class[classes::of(len)].push_back(Idle { slab, len, since: self.clock });
    }

    /// The most recently used allocation of the class of `len` that is large enough.
    pub fn take(&mut self, len: usize) -> Option<u32> {
        let class = self.by_class.get_mut(classes::of(len))?;
        let idle = match class.back()?.len >= len {
            true => class.pop_back()?,
            false => class.remove(class.iter().rposition(|idle| idle.len >= len)?)?,
        };
        self.bytes -= idle.len;
        Some(idle.slab)
    }

    pub fn take_oldest(&mut self) -> Option<u32> {
        let oldest = self.by_class.iter_mut().filter(|class| !class.is_empty()).min_by_key(|class| class[0].since)?;
        let idle = oldest.pop_front()?;
        self.bytes -= idle.len;
        Some(idle.slab)
    }
}
