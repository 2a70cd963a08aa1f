//! The order of `depend` clauses. Unlike the engine's graph, it includes predecessors that have finished.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferry_sys::sanitizer::Clock;

use crate::depend::Dependence;

#[derive(Default)]
struct Location {
    written: Clock,
    read: Clock,
}

/// Those of sibling tasks.
#[derive(Default)]
pub struct Dependences {
    by_address: foldhash::HashMap<usize, Arc<Location>>,
    /// Every task with a dependence reads this, and one on `omp_all_memory` writes it.
    all_memory: Option<Arc<Location>>,
    has_all_memory: bool,
}

/// The locations of one task, and whether it writes each.
#[derive(Default)]
pub struct Edges(Vec<(Arc<Location>, bool)>);

impl Dependences {
    pub fn edges(&mut self, dependences: impl Iterator<Item = Dependence>) -> Edges {
        let (mut edges, mut writes_all) = (Vec::new(), false);
        for dependence in dependences {
            match dependence {
                Dependence::In(address) | Dependence::Out(address) => {
                    let location = Arc::clone(self.by_address.entry(address).or_default());
                    edges.push((location, dependence == Dependence::Out(address)));
                }
                Dependence::AllMemory => writes_all = true,
            }
        }
        if writes_all || !edges.is_empty() {
            edges.push((Arc::clone(self.all_memory.get_or_insert_default()), writes_all));
        }
        self.has_all_memory |= writes_all;
        Edges(edges)
    }

    /// Whether an earlier task may have named the same storage.
    pub fn knows(&self, dependence: Dependence) -> bool {
        match dependence {
            Dependence::In(address) | Dependence::Out(address) => {
                self.has_all_memory || self.by_address.contains_key(&address)
            }
            Dependence::AllMemory => self.all_memory.is_some(),
        }
    }
}

impl Edges {
    /// For a task that starts.
    pub fn acquire(&self) {
        for (location, writes) in &self.0 {
            location.written.acquire();
            if *writes {
                location.read.acquire();
            }
        }
    }

    /// For a task that ends, before any successor can start.
    pub fn release(&self) {
        for (location, writes) in &self.0 {
            if *writes { &location.written } else { &location.read }.release();
        }
    }
}
