//! Device storage as it comes and goes: mappings, globals and the blocks of routines, and whom to charge for each.

use std::ffi::CStr;
use std::time::Instant;

use ferry_core::{Address, ConstructKind, MappingView, Motion, Outcome, Routine};
use ferry_device::{DeviceAddr, DeviceNum};
use ferry_model::{HostAddr, HostRange, Item, Location, MapFlags, Position, Role};

use super::Recorder;
use super::items::Mapping;
use super::memory::{Memory, Reach};
use super::names::{SiteId, Subject, SubjectId, Variable, VariableId, entry};
use super::scope::{Activity, Scope};
use super::waste::{MIN_BYTES, Storage};

impl Recorder {
    /// Whom to charge for the host bytes `range`, whose device copy is at `address`.
    pub(super) fn subject(
        &mut self,
        device: DeviceNum,
        range: HostRange,
        address: DeviceAddr,
        flags: MapFlags,
    ) -> Option<SubjectId> {
        let site = self.site()?;
        let scope = self.scopes.current()?;
        let construct = if let Activity::Construct { kind, .. } = scope.activity { Some(kind) } else { None };
        let item = scope.lists.items.covering(&mut self.names, range, flags).copied();
        let named = item.and_then(|item| self.names.item(item.name).or_else(|| self.find_name(site, &item)));
        let variable = match named {
            Some((variable, _)) => variable,
            None => match entry(&mut self.memories, device.0).holding(address) {
                Some(block) => self.names.subjects[block.subject].variable,
                None => self.names.variables.number(Variable::Unnamed { site, item: item.map(|item| item.index) }),
            },
        };
        let has = |flag| item.is_some_and(|item| item.flags.contains(flag));
        let subject = Subject {
            site,
            construct,
            variable,
            expression: named.map(|(_, expression)| expression),
            implicit: has(MapFlags::IMPLICIT),
            private: item.is_some_and(|item| item.role == Role::Private),
            always: has(MapFlags::ALWAYS),
        };
        Some(self.names.subjects.number(subject))
    }

    /// Flang names no implicit map, so the debug information is asked which variable lies there.
    fn find_name(&mut self, site: SiteId, item: &Item) -> Option<(VariableId, u32)> {
        let data = *self.scopes.current()?.lists.items.described_by(item);
        if let Some(named) = self.names.item(data.name) {
            return Some(named);
        }
        let keys = [(site, data.index, HostAddr::NULL), (site, data.index, data.begin)];
        if let Some(&named) = keys.iter().find_map(|key| self.names.found.get(key)) {
            return named;
        }
        self.read_variables()?;
        let view = self.scopes.current()?.lists.view.as_ref()?;
        let owner = view.owner(data.range());
        let named = owner.map(|(variable, _)| {
            let file = data.name.declaration().map(|it| it.file).filter(|file| !file.ends_with(".mod"));
            let declared = file.map(|file| Position { file, function: String::new(), line: variable.line, column: 0 });
            self.names.named(variable.expression.clone(), declared)
        });
        // What a directive calls its own variable holds for all storage that it is given later.
        let is_own = view.calls.is_empty() || owner.is_some_and(|(_, is_own)| is_own) && !data.from_mapper;
        self.names.found.insert(keys[usize::from(!is_own)], named);
        named
    }

    pub(super) fn absent(&mut self, device: DeviceNum, item: &Item) {
        let Some(scope) = self.scopes.current().filter(|_| self.seeks_waste) else { return };
        if matches!(scope.activity, Activity::Construct { kind: ConstructKind::Update, .. }) {
            let began = Instant::now();
            let part = if item.role == Role::Strided { HostRange::new(item.begin, 1) } else { item.range() };
            let motion = if item.flags.contains(MapFlags::TO) { Motion::ToDevice } else { Motion::FromDevice };
            self.follow_idle_update(device, part, motion);
            self.charge_profiler(began.elapsed());
        }
    }

    pub(super) fn declared(&mut self, device: DeviceNum, name: &CStr, address: DeviceAddr, len: usize) {
        let variable = Variable::Named { name: name.to_string_lossy().into_owned(), declared: None };
        let variable = self.names.variables.number(variable);
        let site = self.names.site(Location::default(), self.unwinder.caller);
        let subject = self.names.subjects.number(Subject { site, variable, ..Subject::default() });
        let memory = self.memory(device);
        memory.remove(address);
        let block = memory.add(address, len, subject);
        (block.is_global, block.reach) = (true, Reach::Kernels);
    }

    pub(super) fn found(&mut self, mapping: &MappingView) {
        // A `target` finds its mappings again as it ends.
        if let Some(scope) = self.scopes.current().filter(|scope| scope.kernel.is_none()) {
            scope.lists.items.mappings.push(Mapping { host: mapping.host, device: mapping.device });
        }
    }

    pub(super) fn created(&mut self, device: DeviceNum, mapping: &MappingView) {
        let began = Instant::now();
        self.found(mapping);
        self.allocated(device, mapping.host, mapping.device);
        self.charge_profiler(began.elapsed());
    }

    /// `host` begins at null for a block of `omp_target_alloc`.
    fn allocated(&mut self, device: DeviceNum, host: HostRange, address: DeviceAddr) {
        let Some(id) = self.subject(device, host, address, MapFlags::TO | MapFlags::FROM) else { return };
        self.memory(device).add(address, host.len(), id);
        if self.seeks_waste && host.len() >= MIN_BYTES {
            let variable = self.names.subjects[id].variable;
            let repeated = self.waste.allocated(id, Storage { device, variable, host: host.begin, len: host.len() });
            if let Some(scope) = self.scopes.current() {
                scope.lists.allocated.push((address, repeated.then_some(id)));
            }
            self.follow_mapping(device, host, id);
        }
    }

    pub(super) fn released(&mut self, device: DeviceNum, address: DeviceAddr, host: HostAddr) {
        let memory = entry(&mut self.memories, device.0);
        if let Some(block) = memory.remove(address).filter(|block| self.seeks_waste && block.len >= MIN_BYTES) {
            let variable = self.names.subjects[block.subject].variable;
            self.waste.abandoned(&block, memory.epoch);
            self.waste.freed(Storage { device, variable, host, len: block.len });
        }
    }

    pub(super) fn called(&mut self, device: DeviceNum, routine: Routine) {
        let name = match routine {
            Routine::Allocate { .. } => &"omp_target_alloc",
            Routine::Free(_) => &"omp_target_free",
            Routine::Copy { .. } => &"omp_target_memcpy",
            Routine::CopyShaped { .. } => &"omp_target_memcpy_rect",
            Routine::Fill { .. } => &"omp_target_memset",
            Routine::Associate { .. } => &"omp_target_associate_ptr",
            Routine::Disassociate(_) => &"omp_target_disassociate_ptr",
        };
        let mut between_devices = false;
        match routine {
            // The block is forgotten before another thread can get its address.
            Routine::Free(address) => self.released(device, address, HostAddr::NULL),
            Routine::Copy { to, from, .. } | Routine::CopyShaped { to, from, .. } => {
                if let Address::Device(source, address) = from {
                    self.memory(source).read_by_routine(address);
                    between_devices = matches!(to, Address::Device(..));
                }
            }
            _ => {}
        }
        self.begin(Activity::Routine { name, between_devices }, None);
    }

    pub(super) fn returned(&mut self, device: DeviceNum, routine: Routine, outcome: Outcome) {
        if let (Routine::Allocate { len }, Outcome::Allocated(address)) = (routine, outcome) {
            self.allocated(device, HostRange::new(HostAddr::NULL, len), address);
            self.memory(device).widen_reach(address, Reach::Kernels);
        }
        self.end(device);
    }
}

impl Scope {
    /// Notes in `memory` which pointers the construct has attached, and which addresses it has given to the program.
    pub(super) fn expose(&mut self, memory: &mut Memory) {
        let mut reach_of_all = if self.reveals { Reach::Anyone } else { Reach::Nobody };
        if std::mem::take(&mut self.attaches) {
            for (holder, pointee) in self.lists.items.attachments() {
                match pointee {
                    Some(pointee) => memory.attach(holder, pointee),
                    None => reach_of_all = reach_of_all.max(Reach::Kernels),
                }
            }
        }
        if reach_of_all != Reach::Nobody {
            self.lists.items.mappings.iter().for_each(|mapping| memory.widen_reach(mapping.device, reach_of_all));
        }
    }
}
