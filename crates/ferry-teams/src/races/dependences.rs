//! The order of `depend` clauses. Unlike the engine's graph, it includes predecessors that have finished.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferry_sys::sanitizer::Clock;

use crate::depend::Dependence;

#[derive(Default)]
struct Location {
    written: Clock,
    read: Clock,
    shared: Clock,
}

impl Location {
    /// What tasks with such a dependence release.
    fn clock(&self, dependence: Dependence) -> &Clock {
        match dependence {
            Dependence::In(_) => &self.read,
            Dependence::InOutSet(_) => &self.shared,
            Dependence::Out(_) | Dependence::AllMemory => &self.written,
        }
    }
}

/// Those of sibling tasks.
#[derive(Default)]
pub struct Dependences {
    by_address: foldhash::HashMap<usize, Arc<Location>>,
    /// Every task with a dependence reads this, and one on `omp_all_memory` writes it.
    all_memory: Option<Arc<Location>>,
    has_all_memory: bool,
}

/// The locations of one task, and how it uses each.
#[derive(Default)]
pub struct Edges(Vec<(Arc<Location>, Dependence)>);

impl Dependences {
    pub fn edges(&mut self, dependences: impl Iterator<Item = Dependence>) -> Edges {
        let (mut edges, mut writes_all) = (Vec::new(), false);
        for dependence in dependences {
            match dependence.address() {
                Some(address) => edges.push((Arc::clone(self.by_address.entry(address).or_default()), dependence)),
                None => writes_all = true,
            }
        }
        if writes_all || !edges.is_empty() {
            let dependence = if writes_all { Dependence::AllMemory } else { Dependence::In(0) };
            edges.push((Arc::clone(self.all_memory.get_or_insert_default()), dependence));
        }
        self.has_all_memory |= writes_all;
        Edges(edges)
    }

    /// Whether an earlier task may have named the same storage.
    pub fn knows(&self, dependence: Dependence) -> bool {
        match dependence.address() {
            Some(address) => self.has_all_memory || self.by_address.contains_key(&address),
            None => self.all_memory.is_some(),
        }
    }
}

impl Edges {
    /// For a task that starts.
    pub fn acquire(&self) {
        for (location, dependence) in &self.0 {
            location.written.acquire();
            let others = [&location.read, &location.shared].into_iter();
            others.filter(|&clock| !std::ptr::eq(clock, location.clock(*dependence))).for_each(Clock::acquire);
        }
    }

    /// For a task that ends, before any successor can start.
    pub fn release(&self) {
        self.0.iter().for_each(|(location, dependence)| location.clock(*dependence).release());
    }
}
