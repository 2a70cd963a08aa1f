//! One thread's way to one device, and the constructs that it runs there.
//!
//! A `target` construct starts in [`DeviceBinding::target`], and its functions stand in the order in which they are
//! called. If the directive has a cached plan that still holds, that is run. Otherwise it is decoded and decided.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferry_device::DeviceAddr;
use ferry_model::{Construct, ConstructKind, Directive, HostAddr, HostRange, Location, MapFlags, Position};

use crate::cache::PlanCache;
use crate::environment::{Environment, ThreadQueue};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::plan::Phase;
use crate::registry::{KernelCache, KernelEntry};
use crate::runtime::Runtime;
use crate::split::Split;
use crate::sync::Reader;
use crate::table::{Cursor, Table};
use crate::transaction::{Region, Source, Transaction};
use crate::zero_copy;

/// It serves one construct at a time.
pub struct DeviceBinding {
    environment: Arc<Environment>,
    thread: ThreadQueue,
    kernels: KernelCache,
    /// Where in the table a routine last searched.
    cursor: Cursor,
}

impl DeviceBinding {
    pub fn new(environment: &Arc<Environment>) -> Result<Self> {
        let (thread, (kernels, cursor)) = (environment.thread_queue()?, Default::default());
        if environment.bindings.fetch_add(1, Relaxed) != 0 {
            environment.contended.store(true, Relaxed);
        }
        Ok(Self { environment: Arc::clone(environment), thread, kernels, cursor })
    }

    /// Leaves the queue to the next thread that needs one, and frees what the cached plans keep.
    pub fn retire(self) {
        self.environment.bindings.fetch_sub(1, Relaxed);
        self.environment.recycle(self.thread);
    }

    pub fn environment(&self) -> &Arc<Environment> {
        &self.environment
    }

    /// The kernel of the region whose host address is `id`.
    #[inline(always)]
    pub fn kernel(&mut self, runtime: &Runtime, id: HostAddr) -> Result<&KernelEntry> {
        self.kernels.get(&runtime.registry, &self.environment, id)
    }

    /// # Safety
    /// The region's kernel must take the directive's arguments.
    #[inline(always)]
    pub unsafe fn target(&mut self, directive: impl Directive + Copy, region: &Region) -> Result<()> {
        assert_eq!(directive.kind(), ConstructKind::Target);
        if self.thread.plan.rules.zero_copy {
            return self.run_in_place(&{ directive }, Some(region));
        }
        self.run(directive, Some(region))
    }

    #[inline(always)]
    pub fn update(&mut self, directive: impl Directive + Copy) -> Result<()> {
        assert_eq!(directive.kind(), ConstructKind::Update);
        if self.thread.plan.rules.zero_copy {
            self.run_in_place(&{ directive }, None)
        } else {
            self.run(directive, None)
        }
    }

    #[inline(never)]
    fn run_in_place(&mut self, directive: &(impl Directive + Copy), region: Option<&Region>) -> Result<()> {
        self.with_zero_copy(|this| this.run(*directive, region))
    }

    /// Runs a `target` construct with the region that [`target`](Self::target) was given, or else an update.
    #[inline(always)]
    fn run(&mut self, directive: impl Directive + Copy, region: Option<&Region>) -> Result<()> {
        // Plans are cached only where constructs are so cheap that deciding them matters, and while nobody listens.
        let key = (self.thread.caches_plans && !self.environment.observers.is_listening()).then(|| directive.key());
        if let Some(result) = key.and_then(
            #[inline(always)]
            |key| self.run_cached(key, &directive, region),
        ) {
            return result;
        }
        // Only this copy needs an address, so a cached plan is run with the directive in registers.
        self.run_in_full(key, &{ directive }, region)
    }

    /// `None` if no cached plan holds, and nothing was done.
    #[inline(always)]
    fn run_cached(&mut self, key: u64, directive: &impl Directive, region: Option<&Region>) -> Option<Result<()>> {
        let (environment, ThreadQueue { reader, queue, cache, .. }) = (&*self.environment, &mut self.thread);
        let (cached, in_use) = cache.find(key, directive)?;
        let (kind, location, nowait) = (directive.kind(), directive.location(), directive.nowait());
        macro_rules! begin {
            ($table:expr) => {{
                if !cached.holds($table) {
                    return None;
                }
                // A store whose address comes this late holds up the loads behind it on some processors.
                if !*in_use {
                    *in_use = true;
                }
                let construct = Construct { kind, items: &cached.items, location, nowait };
                Transaction {
                    environment,
                    queue: &mut **queue,
                    plan: &mut cached.plan,
                    construct,
                    source: Source::Cache,
                }
            }};
        }
        let Some(region) = region else {
            let table = environment.table.read(reader);
            return Some(begin!(&table).submit(Phase::Entry, 0).map_err(|error| located(error, environment, location)));
        };
        let (committed, mut transaction);
        if cached.plan.uses.creates_any() {
            let mut table = environment.table.write();
            transaction = begin!(&table);
            committed = transaction.commit_exclusive(&mut table).ok()?;
        } else {
            let mut table = environment.table.read(reader);
            transaction = begin!(&table);
            committed = transaction.commit_shared(&mut table);
        }
        let result = match committed {
            Ok(()) => run_region(&mut transaction, reader, region),
            Err(_) => committed.inspect_err(|_| transaction.abandon(reader)),
        };
        if !transaction.plan.repeatable {
            cache.evict(key, &environment.pool);
        }
        Some(result.map_err(|error| located(error, environment, location)))
    }

    #[inline(never)]
    fn run_in_full(&mut self, key: Option<u64>, directive: &impl Directive, region: Option<&Region>) -> Result<()> {
        let result = self.transact(
            directive,
            Source::New,
            #[inline(always)]
            |transaction, reader, cache| {
                match region {
                    Some(region) => transaction.map(reader).and_then(|()| run_region(transaction, reader, region))?,
                    None => transaction.update(reader)?,
                }
                let Transaction { environment, plan, construct, .. } = transaction;
                let memory = (&*environment.pool, &environment.info, environment.longest_kept_block());
                if !key.is_some_and(|key| cache.is_due(key) && cache.keep((key, directive), construct, plan, memory)) {
                    transaction.free();
                }
                Ok(())
            },
        );
        // A construct that has no location may have one in its kernel's name.
        let names = self.thread.items.iter().map(|item| item.name);
        result.map_err(|error| error.at_position(region.and_then(|region| Position::of_kernel(region.name, names))))
    }

    /// `target enter data`, or the start of `target data`. `answer` is given the index and the device address of each
    /// item that asks for that.
    #[inline]
    pub fn enter(&mut self, directive: &impl Directive, mut answer: impl FnMut(u32, DeviceAddr)) -> Result<()> {
        assert_eq!(directive.kind(), ConstructKind::Enter);
        self.with_zero_copy(
            #[inline(always)]
            |this| {
                this.transact(
                    directive,
                    Source::New,
                    #[inline(always)]
                    |transaction, reader, _| {
                        transaction.map(reader)?;
                        transaction.finish_entry(reader)?;
                        if transaction.construct.items.any(MapFlags::USE_DEVICE) {
                            reveal(transaction, reader, &mut answer);
                        }
                        Ok(())
                    },
                )
            },
        )
    }

    /// Like [`enter`](Self::enter), but may return before the copies are done.
    ///
    /// # Safety
    /// The host bytes that the directive copies must stay valid until the split has been waited for.
    pub unsafe fn issue(
        &mut self,
        directive: &impl Directive,
        answer: impl FnMut(u32, DeviceAddr),
    ) -> Result<Option<Split>> {
        self.thread.items.clear();
        let is_plain = directive.decode(&mut self.thread.items).is_ok() && !self.thread.items.any(MapFlags::USE_DEVICE);
        // Observers time work inside its construct, and a device address that the program is given may be used at once.
        if !is_plain || self.environment.is_watched() || self.environment.info.zero_copy {
            return self.enter(directive, answer).map(|()| None);
        }
        let spare = self.environment.thread_queue()?;
        if let Err(error) = self.transact(directive, Source::Split, |transaction, reader, _| transaction.map(reader)) {
            self.environment.recycle(spare);
            return Err(error);
        }
        let mut used = std::mem::replace(&mut self.thread, spare);
        std::mem::swap(&mut self.thread.cache, &mut used.cache);
        Split::start(&self.environment, used, directive.location())
    }

    /// `target exit data`, or the end of `target data`.
    #[inline]
    pub fn exit(&mut self, directive: &impl Directive) -> Result<()> {
        assert_eq!(directive.kind(), ConstructKind::Exit);
        self.with_zero_copy(
            #[inline(always)]
            |this| {
                this.transact(
                    directive,
                    Source::New,
                    #[inline(always)]
                    |transaction, reader, _| transaction.unmap(reader).inspect(|()| transaction.free()),
                )
            },
        )
    }

    /// The device address of a host byte, if that byte itself is mapped. `reveals` says that the program gets it.
    pub fn mapped_address(&mut self, host: HostAddr, reveals: bool) -> Option<DeviceAddr> {
        loop {
            let epoch = self.environment.gate.epoch();
            let table = self.environment.table.read(&mut self.thread.reader);
            let mapping = &table[table.holding(host, &mut self.cursor)?];
            if !mapping.is_busy() {
                if reveals && self.environment.info.zero_copy {
                    mapping.set_revealed(true);
                }
                return Some(mapping.device + host.since(mapping.host.begin));
            }
            drop(table);
            self.environment.wait_for_others(epoch);
        }
    }

    /// The extent of the mapping that holds a host byte.
    pub fn mapped_range(&mut self, host: HostAddr) -> Option<HostRange> {
        let table = self.environment.table.read(&mut self.thread.reader);
        table.holding(host, &mut self.cursor).map(|id| table[id].host)
    }

    /// Whether any byte of `range` is mapped.
    pub fn overlaps_mapping(&mut self, range: HostRange) -> bool {
        self.environment.table.read(&mut self.thread.reader).first_overlapping(range, &mut self.cursor).is_some()
    }

    /// Decodes the directive, runs `body` between the events that open and close it, and says where an error happened.
    #[inline(always)]
    fn transact(
        &mut self,
        directive: &impl Directive,
        source: Source,
        body: impl FnOnce(&mut Transaction<'_>, &mut Reader<Table>, &mut PlanCache) -> Result<()>,
    ) -> Result<()> {
        let (environment, ThreadQueue { reader, queue, items, plan, cache, .. }) =
            (&*self.environment, &mut self.thread);
        let (kind, location, listening) =
            (directive.kind(), directive.location(), environment.observers.is_listening());
        items.clear();
        directive.decode(items).map_err(|error| Error::from(error).at(location))?;
        plan.begin(listening, environment.shares_host_memory());
        let construct = Construct { kind, items, location, nowait: directive.nowait() };
        let transaction = &mut Transaction { environment, queue: &mut **queue, plan, construct, source };
        if listening {
            transaction.emit(Event::Begin(kind, &construct));
        }
        let result = body(transaction, reader, cache);
        transaction.emit_notes();
        if listening {
            transaction.emit(Event::End(kind, environment));
        }
        result.map_err(|error| located(error, environment, location))
    }

    /// Runs a construct, and again if it has needed a mapping that was in place to be moved first.
    #[inline(always)]
    fn with_zero_copy(&mut self, mut construct: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let environment = self.environment.info.zero_copy.then(|| Arc::clone(&self.environment));
        loop {
            let running = environment.as_deref().map(zero_copy::keep_in_place);
            let result = construct(self);
            drop(running);
            match (&result, &environment) {
                (Err(error), Some(environment)) if zero_copy::remedy(environment, error)? => {}
                _ => return result,
            }
        }
    }
}

#[inline(always)]
fn run_region(transaction: &mut Transaction<'_>, reader: &mut Reader<Table>, region: &Region) -> Result<()> {
    // SAFETY: every region here has come through `target`, with the directive that its kernel takes.
    unsafe { transaction.run_region(reader, region) }
}

#[inline(never)]
fn reveal(transaction: &Transaction<'_>, reader: &mut Reader<Table>, answer: &mut dyn FnMut(u32, DeviceAddr)) {
    let Transaction { environment, plan, construct, .. } = transaction;
    if environment.info.zero_copy {
        let table = environment.table.read(reader);
        let asking = (0..construct.items.len()).filter(|&it| construct.items[it].flags.contains(MapFlags::USE_DEVICE));
        asking.filter_map(|index| plan.use_of(index)).for_each(|used| table[used.id].set_revealed(true));
    }
    plan.device_addresses(construct).for_each(|(index, address)| answer(index, address));
}

#[cold]
fn located(error: Error, environment: &Environment, location: Location) -> Error {
    error.on(environment.number).at(location)
}
