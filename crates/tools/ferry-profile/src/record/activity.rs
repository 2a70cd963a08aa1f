//! Opens and closes the scope of a construct or a routine, and accounts for its time.

use std::time::Instant;

use ferry_core::{Construct, ConstructKind};
use ferry_device::DeviceNum;
use ferry_model::{Location, MapFlags};

use super::names::{SiteId, entry};
use super::scope::{Activity, CURRENT, Lists, Scope, Working};
use super::timeline::Label;
use super::{Kernel, Recorder, nanos};

impl Recorder {
    pub(super) fn begin(&mut self, activity: Activity, construct: Option<&Construct<'_>>) {
        let scopes = &mut self.scopes;
        let (place, mut lists) = scopes.vacancies.pop().unwrap_or_else(|| (scopes.places.len(), Lists::default()));
        lists.items.reset(construct);
        lists.allocated.clear();
        lists.callers.clear();
        lists.view = None;
        let location = construct.map_or_else(Location::default, |construct| construct.location);
        // Finding a site may read the stack. A `target` on data that is present needs none after its first launch.
        let is_target = matches!(activity, Activity::Construct { kind: ConstructKind::Target, .. });
        let scope = Scope {
            outer: CURRENT.replace(Some(place)),
            thread: scopes.thread_track(),
            activity,
            location,
            site: (!is_target).then(|| self.names.site(location, self.unwinder.caller)),
            path: None,
            kernel: None,
            launched: None,
            elsewhere: 0,
            working: None,
            attaches: false,
            reveals: construct.is_some_and(|construct| construct.items.any(MapFlags::USE_DEVICE)),
            lists,
            began: Instant::now(),
        };
        *entry(&mut scopes.places, place as u32) = Some(scope);
    }

    pub(super) fn site(&mut self) -> Option<SiteId> {
        let scope = self.scopes.current()?;
        Some(*scope.site.get_or_insert_with(|| self.names.site(scope.location, self.unwinder.caller)))
    }

    pub(super) fn launch(&mut self, symbol: &str) {
        let launched = Some(Instant::now());
        let number = match self.kernel_numbers.get(symbol) {
            Some(&number) => number,
            None => {
                let Some(site) = self.site() else { return };
                self.kernel_numbers.insert(symbol.into(), self.kernels.len() as u32);
                let file = self.scopes.current().and_then(|scope| scope.lists.items.file_of(symbol));
                self.kernels.push(Kernel { symbol: symbol.into(), site, file, launches: 0, nanos: 0 });
                self.kernels.len() as u32 - 1
            }
        };
        self.kernels[number as usize].launches += 1;
        if let Some(scope) = self.scopes.current() {
            (scope.kernel, scope.launched) = (Some(number), launched);
        }
    }

    pub(super) fn end(&mut self, device: DeviceNum) {
        let now = Instant::now();
        let Some(place) = CURRENT.get() else { return };
        let Some(mut scope) = self.scopes.places.get_mut(place).and_then(Option::take) else { return };
        CURRENT.set(scope.outer);
        let own = nanos(now - scope.began).saturating_sub(scope.elsewhere);
        self.runtime_nanos += own;
        let memory = entry(&mut self.memories, device.0);
        // The pool is not timed by itself, so each mapping gets an equal part of the runtime's time.
        let share = own / scope.lists.items.mappings.len().max(1) as u64;
        for &(address, repeated) in &scope.lists.allocated {
            memory.blocks.entry(address).and_modify(|block| block.nanos = share);
            if let Some(subject) = repeated {
                self.waste.account(subject).repeated_allocations.nanos += share;
            }
        }
        if self.seeks_waste {
            scope.expose(memory);
        }
        self.draw(&scope, now);
        self.scopes.vacancies.push((place, scope.lists));
    }

    /// Ends the scopes of all threads at `now`, and says whether there were any.
    pub(super) fn cut_short(&mut self, now: Instant) -> bool {
        // Nothing of the program's threads is freed: one of them may have stopped with its heap locked.
        std::mem::take(&mut self.scopes.vacancies).leak();
        let places = std::mem::take(&mut self.scopes.places).leak();
        for scope in places.iter().flatten() {
            if let Some(Working { queue, label, since }) = scope.working {
                if let Label::Kernel(kernel) = label {
                    self.kernels[kernel as usize].nanos += nanos(now - since);
                }
                self.add_span(queue, since..now, label, 0);
            }
            self.draw(scope, now);
        }
        places.iter().any(Option::is_some)
    }

    fn draw(&mut self, scope: &Scope, ended: Instant) {
        let label = match (scope.activity, scope.kernel, scope.site) {
            _ if scope.outer.is_some() => return,
            (Activity::Construct { nowait, .. }, Some(kernel), _) => Label::Target { kernel, nowait },
            (Activity::Construct { kind, nowait }, None, Some(site)) => Label::Data { kind, nowait, site },
            (Activity::Routine { name, .. }, _, Some(site)) => Label::Routine { name, site },
            (_, _, None) => return,
        };
        self.add_span(scope.thread, scope.began..ended, label, 0);
    }
}
