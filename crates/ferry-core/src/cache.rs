//! Keeps the plan of a directive that repeats, so that it need not be decided again.
//!
//! A plan follows from the list items and from the few mappings that they meet. So a cached plan holds while its front
//! end recognises the items, and those mappings are as they were. The table's version shows at once that they are;
//! when it has changed, the plan's own premises are checked. Mappings that come and go elsewhere, or that are made anew
//! for each step of a loop, therefore cost a few lookups and not the plan.

#![forbid(unsafe_code)]

use ferry_device::{DeviceInfo, Pool};
use ferry_model::{Construct, ConstructKind, Directive, HostAddr, HostRange, Items, MapFlags, Role, Signature};

use crate::plan::{Phase, Plan};
use crate::table::{Cursor, POINTER_LEN, Table};

const SLOTS: usize = 512;
/// A directive must first show that it repeats. The number doubles each time that its plan is kept in vain.
const MIN_HITS: u16 = 3;
/// The most device memory that one plan, and that all of a cache's, keep for their mappings and private items.
const MAX_BYTES: usize = 64 << 10;
const MAX_TOTAL_BYTES: usize = 1 << 20;

/// A plan that has run, with the blocks of its new mappings and private items.
#[derive(Default)]
pub struct CachedPlan {
    /// `None` while there is nothing to run.
    kind: Option<ConstructKind>,
    signature: Signature,
    /// The arguments that are passed by value, each with its item's index.
    literals: Vec<(u32, u32)>,
    pub plan: Plan,
    pub items: Items,
    premises: Premises,
    bytes: usize,
}

/// What a plan has read from the table, besides the mappings that it uses.
#[derive(Default)]
struct Premises {
    /// Whether these are all. If not, the plan lasts only as long as the table's version.
    complete: bool,
    /// Ranges that no mapping overlaps.
    gaps: Vec<HostRange>,
    /// Pointers that lie in no mapping, with the start of the one whose extended range has them.
    pointers: Vec<(HostAddr, Option<HostAddr>)>,
}

#[derive(Default)]
struct Slot {
    /// The key of the directive that last came here without a plan, and how often in a row it has.
    key: u64,
    hits: u16,
    /// How many times [`MIN_HITS`] has doubled.
    backoff: u8,
    /// Whether the plan has been run since a directive last came here without one.
    in_use: bool,
    cached: Option<Box<CachedPlan>>,
}

/// One thread's plans for one device, by the keys of their directives.
#[derive(Default)]
pub struct PlanCache {
    /// Empty until the thread has run a construct that could be cached.
    slots: Vec<Slot>,
    /// The device memory that all plans keep.
    bytes: usize,
}

fn slot_of(key: u64) -> usize {
    (key >> (u64::BITS - SLOTS.ilog2())) as usize
}

impl PlanCache {
    /// The plan for the directive's items, with its present literals. It may no longer [hold](CachedPlan::holds).
    /// The flag is to be set if it does.
    #[inline(always)]
    pub fn find(&mut self, key: u64, directive: &impl Directive) -> Option<(&mut CachedPlan, &mut bool)> {
        let slot = self.slots.get_mut(slot_of(key))?;
        let cached = slot.cached.as_deref_mut()?;
        if cached.kind != Some(directive.kind()) || !directive.matches(&cached.signature) {
            return None;
        }
        if directive.kind() == ConstructKind::Target {
            for &(argument, index) in &cached.literals {
                cached.plan.arguments[argument as usize] = directive.literal(index);
            }
        }
        Some((cached, &mut slot.in_use))
    }

    /// Counts a construct that has been decided in full, and says whether its plan should be [kept](Self::keep).
    #[inline]
    pub fn is_due(&mut self, key: u64) -> bool {
        if self.slots.is_empty() {
            self.slots.resize_with(SLOTS, Slot::default);
        }
        let slot = &mut self.slots[slot_of(key)];
        // A plan that is in use keeps its slot, or two directives would keep displacing each other.
        if std::mem::take(&mut slot.in_use) || slot.key != key {
            (slot.key, slot.hits, slot.backoff) = (key, 0, 0);
        }
        slot.hits += 1;
        if slot.hits < MIN_HITS << slot.backoff {
            return false;
        }
        (slot.hits, slot.backoff) = (0, (slot.backoff + 1).min(10));
        true
    }

    /// Keeps a plan that has just run, if it can serve again, and says whether it did. Its blocks are then the cache's.
    /// `most` is the longest block that may be kept from the pool.
    #[cold]
    pub fn keep(
        &mut self,
        (key, directive): (u64, &dyn Directive),
        construct: &Construct<'_>,
        plan: &mut Plan,
        (pool, info, most): (&Pool, &DeviceInfo, usize),
    ) -> bool {
        let bytes = plan.allocated_bytes(info, construct);
        let is_cheap = plan.copies_under_lock(Phase::Entry) && plan.copies_under_lock(Phase::Exit);
        if !plan.repeatable || plan.rules.listening || !is_cheap || bytes > MAX_BYTES.min(most) {
            return false;
        }
        self.evict(key, pool);
        if self.bytes + bytes > MAX_TOTAL_BYTES {
            self.release_memory(pool);
        }
        let cached = self.slots[slot_of(key)].cached.get_or_insert_default();
        cached.signature.clear();
        if !directive.sign(construct.items, &mut cached.signature) {
            return false;
        }
        let arguments = construct.items.iter().filter(|item| item.flags.contains(MapFlags::ARGUMENT)).zip(1..);
        cached.literals.clear();
        cached.literals.extend(arguments.filter(|(it, _)| it.role == Role::Literal).map(|(it, at)| (at, it.index)));
        cached.items.copy_from(construct.items);
        cached.premises.gather(plan, construct);
        cached.plan.take_over(plan);
        (cached.kind, cached.bytes) = (Some(construct.kind), bytes);
        self.bytes += bytes;
        true
    }

    /// Drops a plan, and frees the blocks that no mapping has outlived it with.
    #[cold]
    pub fn evict(&mut self, key: u64, pool: &Pool) {
        if let Some(cached) = &mut self.slots[slot_of(key)].cached {
            self.bytes -= cached.discard(pool);
        }
    }

    pub fn release_memory(&mut self, pool: &Pool) {
        if std::mem::take(&mut self.bytes) != 0 {
            let holding = self.slots.iter_mut().filter_map(|slot| slot.cached.as_mut()).filter(|it| it.bytes != 0);
            holding.for_each(|cached| _ = cached.discard(pool));
        }
    }
}

impl CachedPlan {
    /// Whether deciding the same items against `table` would give this plan.
    #[inline(always)]
    pub fn holds(&mut self, table: &Table) -> bool {
        self.plan.stamp.version == table.version() || self.revalidate(table)
    }

    #[inline(never)]
    fn revalidate(&mut self, table: &Table) -> bool {
        let (Self { plan, premises, .. }, now, cursor) = (&mut *self, table.stamp(), &mut Cursor::default());
        if !premises.complete || plan.stamp.epoch != now.epoch {
            return false;
        }
        // Arguments can follow a mapping to another device address. Copies and attached pointers cannot.
        let may_move = [Phase::Entry, Phase::Exit].iter().all(|&phase| plan.copies(phase).cost == 0)
            && !plan.rules.zero_copy
            && plan.uses.iter().all(|used| !used.has_pointers && !used.new);
        let mut moved = false;
        for used in plan.uses.iter_mut().filter(|used| !used.new) {
            let id = match table[used.id].serial == used.serial {
                true => used.id,
                false => match table.first_overlapping(used.host, cursor) {
                    Some((host, id)) if host == used.host => id,
                    _ => return self.settle(moved, false),
                },
            };
            let mapping = &table[id];
            let has_pointers = used.has_pointers || mapping.attached != 0;
            if mapping.is_busy()
                || mapping.lifetime.is_counted() != used.counted
                || has_pointers && plan.stamp.pointers != now.pointers
                || mapping.device != used.device && !may_move
            {
                return self.settle(moved, false);
            }
            moved |= mapping.device != used.device;
            (used.id, used.serial, used.device, used.block) = (id, mapping.serial, mapping.device, mapping.block);
        }
        let start = |id| table[id].host.begin;
        let holds = premises.gaps.iter().all(|&gap| table.first_overlapping(gap, cursor).is_none())
            && premises.pointers.iter().all(|&(pointer, found)| table.pointee(pointer, cursor).map(start) == found);
        if holds {
            plan.stamp = now;
        }
        self.settle(moved, holds)
    }

    /// Brings the arguments in line with the mappings, if any has moved, and passes `holds` on.
    fn settle(&mut self, moved: bool, holds: bool) -> bool {
        if moved && self.kind == Some(ConstructKind::Target) {
            self.plan.retranslate_arguments(&self.items);
        }
        holds
    }

    /// Returns the bytes that it has kept.
    fn discard(&mut self, pool: &Pool) -> usize {
        self.plan.free(pool);
        self.kind = None;
        std::mem::take(&mut self.bytes)
    }
}

impl Premises {
    fn gather(&mut self, plan: &Plan, construct: &Construct<'_>) {
        self.complete = true;
        self.pointers.clear();
        self.gaps.clear();
        self.gaps.extend(plan.uses.created().iter().map(|used| used.host));
        let is_used = |range: HostRange| plan.uses.iter().any(|used| used.host.covers(range));
        for (index, item) in construct.items.iter().enumerate() {
            let slot = HostRange::new(item.slot, POINTER_LEN);
            let has_holder = !item.slot.is_null() && is_used(slot);
            self.gaps.extend((!item.slot.is_null() && !has_holder).then_some(slot));
            match item.role {
                Role::Literal | Role::Private => {}
                Role::Attach if !has_holder => {}
                Role::Storage => self.gaps.extend((!is_used(item.range())).then(|| item.range())),
                Role::Pointer | Role::Attach | Role::Capture | Role::PrivatePointer
                    if construct.kind == ConstructKind::Target =>
                {
                    if !is_used(HostRange::new(item.begin, 1)) {
                        self.pointers.push((item.begin, plan.use_of(index).map(|used| used.host.begin)));
                    }
                }
                _ => self.complete = false,
            }
        }
    }
}
