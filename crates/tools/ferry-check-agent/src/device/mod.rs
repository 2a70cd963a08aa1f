//! The agent in a device's process: it guards the pages on which a kernel could do wrong, and judges each fault.
//!
//! A page is closed while it has slack, or bytes that are undefined or stale. Every access to it is then judged and
//! stepped over, for as long as the budget lasts. After that the page is *unguarded*: it is open until the next kernel.

mod access;
mod stray;

use std::collections::{BTreeMap, BTreeSet};

use ferry_check_wire::{Launch, PAGE, Place, Position, Span};

use crate::arena::{Arena, mark, poison};
use crate::blocks::{Block, Blocks, Order, Shape};
use crate::budget::Budget;
use crate::engine::Tools;
use crate::guards::Guard;
use crate::platform::memory;

const STEPS: usize = 32 << 10;
/// In a block beyond this size, untouched pages open in runs, and one word of poison is taken for chance.
const LARGE: usize = 4 << 20;
const RUN: usize = 16 * PAGE;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Concern {
    FirstPage,
    LastPage,
    Stale,
    Undefined,
}

/// Who pays for the steps on a page.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Account {
    kernel: u64,
    family: u64,
    concern: Concern,
}

pub struct Device {
    arena: Arena,
    number: usize,
    devices: usize,
    blocks: Blocks,
    launches: Vec<Launch>,
    budget: Budget<Account>,
    unguarded: BTreeSet<usize>,
    /// The unguarded pages that kernels may have written since their marks were last made true.
    unscanned: Vec<Span>,
    /// Pages that were mapped only so that a straying kernel can go on.
    stray_pages: Vec<Span>,
    /// By page: one write of the host, for the sake of reports.
    host_writes: BTreeMap<usize, (Span, Place)>,
}

impl Device {
    pub fn attach(arena: i32, number: usize, devices: usize) -> Self {
        Self {
            arena: Arena::open(arena).unwrap_or_else(|error| panic!("cannot open device memory at {arena}: {error}")),
            number,
            devices,
            blocks: Blocks::default(),
            launches: Vec::new(),
            budget: Budget::new(STEPS, 0),
            unguarded: BTreeSet::new(),
            unscanned: Vec::new(),
            stray_pages: Vec::new(),
            host_writes: BTreeMap::new(),
        }
    }

    pub fn apply(&mut self, tools: &mut Tools, order: Order) {
        match order {
            Order::Attach { .. } => {}
            Order::Map(block) => self.map(tools, block),
            Order::Unmap(address) => self.unmap(tools, address),
            Order::Freed(freed) => self.blocks.remember_freed(freed),
            Order::Review(span) => self.review(tools, span.pages()),
            Order::Written(span, place) => _ = self.host_writes.insert(Span::page_of(span.begin).begin, (span, place)),
            Order::Start(launch) => {
                self.launches.push(launch);
                self.budget.next_round();
                tools.reporter.next_round();
                let unguarded = std::mem::take(&mut self.unguarded);
                self.review(tools, unguarded.into_iter().map(Span::page_of));
            }
            Order::Finish { ticket } => {
                self.launches.retain(|launch| launch.ticket != ticket);
                std::mem::take(&mut self.unscanned).into_iter().for_each(|page| self.rescan(page));
                if self.launches.is_empty() {
                    self.remove_stray_pages();
                }
            }
        }
    }

    fn remove_stray_pages(&mut self) {
        // SAFETY: only a faulty kernel uses them, and it would fault again.
        self.stray_pages.drain(..).for_each(|page| unsafe { memory::unmap(page) });
    }

    fn map(&mut self, tools: &mut Tools, block: Block) {
        if !self.blocks.live.contains_key(&block.pages.begin) {
            // SAFETY: an image's pages are replaced by their own contents, and any others are in this device's range.
            let is_mapped = unsafe {
                if block.shape == Shape::Image {
                    self.arena.data(block.in_arena(block.pages)).copy_from_slice(memory::bytes(block.pages));
                }
                self.arena.map_at(block.pages, block.offset)
            };
            assert!(is_mapped, "cannot map device memory; raise vm.max_map_count");
            self.stray_pages.retain(|page| !block.pages.covers(*page));
        }
        let guard = |page| if is_suspect(&self.arena, &block, page) { Guard::Closed } else { Guard::Open };
        tools.guards.set_each(block.pages.pages().map(|page| (page, guard(page))));
        self.blocks.live.insert(block.pages.begin, block);
    }

    fn unmap(&mut self, tools: &mut Tools, address: usize) {
        let Some(block) = self.blocks.live.remove(&address) else { return };
        self.unguarded.extract_if(block.pages.range(), |_| true).for_each(drop);
        self.host_writes.extract_if(block.pages.range(), |_, _| true).for_each(drop);
        if block.shape == Shape::Image {
            return tools.guards.set(block.pages, Guard::Open);
        }
        tools.guards.forget(block.pages);
        // SAFETY: the program has given the block up.
        unsafe { memory::unmap(block.pages) };
    }

    /// Gives pages, in rising order, the guard that their marks call for.
    fn review(&mut self, tools: &mut Tools, pages: impl Iterator<Item = Span>) {
        let mut guards = Vec::new();
        for page in pages {
            if self.is_suspect(page) && tools.guards.guard_at(page.begin) != Guard::Closed {
                let mut accounts = self.accounts(page).into_iter();
                if !accounts.any(|account| account.concern == Concern::Stale || self.budget.can_spend(account)) {
                    self.unguarded.insert(page.begin);
                    continue;
                }
                self.rescan(page);
            }
            if self.blocks.holding(page.begin).is_some() {
                guards.push((page, if self.is_suspect(page) { Guard::Closed } else { Guard::Open }));
            }
        }
        tools.guards.set_each(guards);
    }

    fn is_suspect(&self, page: Span) -> bool {
        self.blocks.holding(page.begin).is_some_and(|block| is_suspect(&self.arena, block, page))
    }

    /// Those that may pay for a step on a suspect page. A block's ends have their own, since defects gather there.
    fn accounts(&self, page: Span) -> Vec<Account> {
        let Some(block) = self.blocks.holding(page.begin) else { return Vec::new() };
        let is_stale = self.arena.page_marks(block.in_arena(page).begin) & mark::STALE != 0;
        let first = match block.shape {
            Shape::Fenced if page.end == block.pages.end => Some(Concern::LastPage),
            Shape::Fenced if page.begin == block.pages.begin => Some(Concern::FirstPage),
            _ => (!is_stale).then_some(Concern::Undefined),
        };
        let kernel = self.launches.last().map_or(0, |launch| launch.kernel);
        let family = block.object_near(page.begin).map_or(0, |object| object.family);
        first
            .into_iter()
            .chain(is_stale.then_some(Concern::Stale))
            .map(|concern| Account { kernel, family, concern })
            .collect()
    }

    /// Finds out from the poison that is left which bytes of an unguarded page are still undefined.
    fn rescan(&self, page: Span) {
        let Some(block) = self.blocks.holding(page.begin) else { return };
        let (page, trusts_one_word) = (block.in_arena(page), block.pages.len() <= LARGE || page.end == block.pages.end);
        if self.arena.page_marks(page.begin) & mark::UNDEFINED == 0 || self.arena.is_poison(page) {
            return;
        }
        let (words, word) = (self.arena.data(page).as_chunks::<4>().0, std::array::from_fn(poison));
        let is_poison = |index: usize| words.get(index) == Some(&word);
        let is_untouched = |index| is_poison(index) && (trusts_one_word || is_poison(index ^ 1));
        let written = |old| if old & mark::UNDEFINED == 0 { old } else { unsure_if_stale(old & !mark::UNDEFINED) };
        match words.contains(&word) {
            true => self
                .arena
                .update_each_mark(page, |at, old| if is_untouched((at - page.begin) / 4) { old } else { written(old) }),
            false => self.arena.update_marks(page, written),
        };
    }

    /// Pays for a step on the page, or else opens it.
    fn keeps_guard(&mut self, tools: &mut Tools, page: Span, writes: bool, opens_window: bool) -> bool {
        let guard = tools.guards.guard_at(page.begin);
        if guard == Guard::Open || guard == Guard::ReadOnly && !writes {
            return false;
        }
        let is_paid = guard == Guard::Closed
            && self.is_suspect(page)
            && self.accounts(page).into_iter().any(|account| self.budget.spend(account));
        let Some(block) = self.blocks.holding(page.begin) else { return false };
        let stored = block.in_arena(page);
        let is_stale = self.arena.page_marks(stored.begin) & mark::STALE != 0;
        if is_stale && writes && (opens_window || !is_paid) {
            self.arena.update_marks(stored, unsure_if_stale);
        }
        if is_paid {
            return true;
        }
        let is_untouched = |page: &Span| self.arena.uniform_mark(block.in_arena(*page).begin) == Some(mark::UNDEFINED);
        let ahead = Span::new(page.end, if block.pages.len() > LARGE && is_untouched(&page) { RUN } else { 0 });
        let ahead = ahead.clipped(Span { end: block.pages.end - PAGE, ..block.pages }).pages().take_while(is_untouched);
        let run = ahead.fold(page, Span::hull);
        tools.guards.set(run, if is_stale && !writes { Guard::ReadOnly } else { Guard::Open });
        self.unguarded.extend(run.pages().map(|page| page.begin));
        self.unscanned.extend(run.pages());
        false
    }

    fn kernel(&self) -> Option<Position> {
        self.launches.last()?.at.clone()
    }
}

fn is_suspect(arena: &Arena, block: &Block, page: Span) -> bool {
    arena.page_marks(block.in_arena(page).begin) & (mark::UNDEFINED | mark::STALE) != 0
        || block.slack().any(|slack| slack.overlaps(page))
}

/// For bytes that kernels may write unseen.
fn unsure_if_stale(old: u8) -> u8 {
    if old & mark::STALE == 0 { old } else { old & !mark::STALE | mark::UNSURE }
}
