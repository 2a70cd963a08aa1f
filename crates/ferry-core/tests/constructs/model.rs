//! OpenMP's mapping rules, written for reading. Host memory is a short array of words, and an address is an index.

use std::ops::Range;

use ferry_model::MapFlags;

/// `None` is a word whose value the rules leave undefined.
pub type Word = Option<u64>;

/// A list item. With no words it is a section of length zero.
#[derive(Debug, Clone)]
pub struct Clause {
    pub base: usize,
    pub words: Range<usize>,
    pub flags: MapFlags,
    /// The word that points to `base`. It is attached always if the item is a `MEMBER`, and otherwise if either side is new.
    pub pointer: Option<usize>,
}

impl Clause {
    fn has(&self, flags: MapFlags) -> bool {
        self.flags.contains(flags)
    }
}

#[derive(Debug, Clone)]
pub struct Mapping {
    pub base: usize,
    pub words: Range<usize>,
    pub dynamic: u32,
    pub hold: u32,
}

/// The construct breaks a rule, and has no effect.
#[derive(Debug)]
pub struct Refused;

#[derive(Debug, Clone)]
pub struct Model {
    pub host: Vec<Word>,
    /// The device's copy of each host word, which counts only where there is a mapping.
    pub device: Vec<Word>,
    attached: Vec<bool>,
    /// In order of address.
    pub mappings: Vec<Mapping>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl Model {
    pub fn new(words: usize) -> Self {
        Self { host: vec![None; words], device: vec![None; words], attached: vec![false; words], mappings: Vec::new() }
    }

    fn holding(&self, word: usize) -> Option<usize> {
        self.mappings.iter().position(|it| it.words.contains(&word))
    }

    /// The mapping that an item uses, if any. An empty one also matches the gap between a mapping and its base.
    pub fn find(&self, clause: &Clause) -> Option<usize> {
        let Range { start, end } = clause.words;
        if start == end {
            let extended = || self.mappings.iter().position(|it| (it.base..it.words.start).contains(&start));
            return self.holding(start).or_else(extended);
        }
        let found = self.mappings.iter().position(|it| overlap(&it.words, &clause.words))?;
        (covers(&self.mappings[found].words, &clause.words) || clause.has(MapFlags::IMPLICIT)).then_some(found)
    }

    fn is_absent(&self, clause: &Clause) -> bool {
        !clause.words.is_empty() && !self.mappings.iter().any(|it| overlap(&it.words, &clause.words))
    }

    /// OpenMP does not say what becomes of a pointer that is attached twice, nor of new storage that is only a part of
    /// an implicit item.
    pub fn specifies(&self, clauses: &[Clause]) -> bool {
        let clash = |a: &Clause, b: &Clause| {
            let nest = covers(&a.words, &b.words) && self.is_absent(a) || covers(&b.words, &a.words);
            let splits = a.has(MapFlags::IMPLICIT) && self.is_absent(b) && overlap(&a.words, &b.words) && !nest;
            splits || a.pointer.is_some() && a.pointer == b.pointer
        };
        !clauses.iter().any(|a| clauses.iter().any(|b| !std::ptr::eq(a, b) && clash(a, b)))
    }

    /// The words of an item that lie in the mapping that it uses, and that copies may write.
    fn copied(&self, clause: &Clause, mapping: usize) -> Vec<usize> {
        let words = clause.words.clone();
        words.filter(|word| self.mappings[mapping].words.contains(word) && !self.attached[*word]).collect()
    }

    /// `translate` gives the device address that stands for a host word, as seen from the mapping that holds another.
    pub fn enter(&mut self, clauses: &[Clause], translate: impl Fn(usize, usize) -> u64) -> Result<(), Refused> {
        let mut absent: Vec<_> = clauses.iter().filter(|it| self.is_absent(it)).collect();
        if absent.iter().any(|it| it.has(MapFlags::PRESENT)) {
            return Err(Refused);
        }
        let (before, mut new) = (self.clone(), Vec::new());
        absent.sort_by_key(|it| std::cmp::Reverse(it.words.len()));
        for clause in absent {
            if self.is_absent(clause) {
                self.mappings.push(Mapping { base: clause.base, words: clause.words.clone(), dynamic: 0, hold: 0 });
                self.device[clause.words.clone()].fill(None);
                self.attached[clause.words.clone()].fill(false);
                new.push(clause.words.start);
            }
        }
        self.mappings.sort_by_key(|it| it.words.start);
        if clauses.iter().any(|it| (it.has(MapFlags::PRESENT) || !it.words.is_empty()) && self.find(it).is_none()) {
            *self = before;
            return Err(Refused);
        }

        let is_new: Vec<_> = self.mappings.iter().map(|it| new.contains(&it.words.start)).collect();
        let used: Vec<_> = clauses.iter().filter_map(|it| Some((it, self.find(it)?))).collect();
        for (index, mapping) in self.mappings.iter_mut().enumerate() {
            let counts = |hold| used.iter().any(|&(it, found)| found == index && it.has(MapFlags::HOLD) == hold);
            mapping.dynamic += u32::from(counts(false));
            mapping.hold += u32::from(counts(true));
        }
        for &(clause, mapping) in &used {
            if clause.has(MapFlags::TO) && (is_new[mapping] || clause.has(MapFlags::ALWAYS)) {
                self.copied(clause, mapping).into_iter().for_each(|word| self.device[word] = self.host[word]);
            }
        }
        for &(clause, mapping) in &used {
            if let Some(pointer) = clause.pointer
                && let Some(holder) = self.holding(pointer)
                && (clause.has(MapFlags::MEMBER) || is_new[holder] || is_new[mapping])
            {
                self.device[pointer] = Some(translate(clause.base, self.mappings[mapping].words.start));
                self.attached[pointer] = true;
            }
        }
        Ok(())
    }

    pub fn exit(&mut self, clauses: &[Clause]) -> Result<(), Refused> {
        if clauses.iter().any(|it| it.has(MapFlags::PRESENT) && self.find(it).is_none()) {
            return Err(Refused);
        }
        let used: Vec<_> = clauses.iter().filter_map(|it| Some((it, self.find(it)?))).collect();
        for (index, mapping) in self.mappings.iter_mut().enumerate() {
            let any = |test: &dyn Fn(&Clause) -> bool| used.iter().any(|&(it, found)| found == index && test(it));
            mapping.dynamic = mapping.dynamic.saturating_sub(any(&|it| !it.has(MapFlags::HOLD)).into());
            mapping.hold = mapping.hold.saturating_sub(any(&|it| it.has(MapFlags::HOLD)).into());
            if any(&|it| it.has(MapFlags::DELETE)) {
                mapping.dynamic = 0;
            }
        }
        let ends = |mapping: &Mapping| mapping.dynamic == 0 && mapping.hold == 0;
        for &(clause, mapping) in &used {
            if clause.has(MapFlags::FROM) && (ends(&self.mappings[mapping]) || clause.has(MapFlags::ALWAYS)) {
                self.copied(clause, mapping).into_iter().for_each(|word| self.host[word] = self.device[word]);
            }
        }
        self.mappings.retain(|mapping| !ends(mapping));
        Ok(())
    }

    pub fn update(&mut self, words: &[usize], flags: MapFlags) -> Result<(), Refused> {
        if flags.contains(MapFlags::PRESENT) && words.iter().any(|&word| self.holding(word).is_none()) {
            return Err(Refused);
        }
        for &word in words {
            match flags.contains(MapFlags::TO) {
                _ if self.holding(word).is_none() || self.attached[word] => {}
                true => self.device[word] = self.host[word],
                false => self.host[word] = self.device[word],
            }
        }
        Ok(())
    }
}
