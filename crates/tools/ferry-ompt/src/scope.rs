//! The callbacks and records of one construct or routine.
//!
//! The callbacks of a copy or a kernel enclose it, so a tool may time it and look at its data. Allocation and deletion
//! are reported as instants: the pool has done the first, and has yet to do the second.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use ferry_core::{Construct, ConstructKind, Event, Job, Outcome, Routine, Timing};
use ferry_device::{DeviceAddr, Op, Place};
use ferry_model::{HostAddr, HostRange, Role};

use crate::abi::{Data, DataKind, DataRecord, Endpoint, Id, KernelRecord, RecordBody, TargetKind, TargetRecord, code};
use crate::device::Device;
use crate::tool::Tool;
use crate::{Ompt, lock};

/// An address, and the number of the device that it is on.
#[derive(Clone, Copy)]
struct Side {
    address: usize,
    device: c_int,
}

/// What a deletion has for a destination.
const NOWHERE: Side = Side { address: 0, device: -1 };

#[derive(Clone, Copy)]
struct Operation {
    kind: DataKind,
    from: Side,
    to: Side,
    bytes: usize,
}

/// It stays in its box, because the tool is given pointers to its fields.
struct Scope {
    outer: Option<Box<Scope>>,
    tool: &'static Tool,
    device: &'static Device,
    host: c_int,
    caller: usize,
    /// `None` for a routine.
    kind: Option<TargetKind>,
    id: Id,
    /// The tool's data of the task that met the construct, and of the target task.
    task: *mut Data,
    target_task: *mut Data,
    /// Stands in for a task's data, where libomp has none to give.
    spare: Cell<Data>,
    target_data: Cell<Data>,
    operation_id: Cell<Id>,
    /// The operation that has begun, and when.
    open: Cell<Option<(Operation, Instant)>>,
    /// The `firstprivate` arrays, which no mapping announces, and the device copies that they have got.
    privates: Vec<(HostRange, Cell<DeviceAddr>)>,
}

thread_local! {
    /// The innermost scope; a kernel on a CPU device may call routines. It has no destructor, so it outlasts exit.
    static CURRENT: Cell<ManuallyDrop<Option<Box<Scope>>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

fn new_id() -> Id {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

pub fn observe(ompt: &Ompt, tool: &'static Tool, device: &'static Device, event: Event<'_>) {
    // While the tool runs, the thread has no scope, and so whatever the tool calls gets one of its own.
    let mut current = ManuallyDrop::into_inner(CURRENT.take());
    if let Event::Begin(..) | Event::Call(_) = event {
        current = Some(Box::new(Scope {
            outer: current,
            tool,
            device,
            host: (ompt.host)() as c_int,
            caller: (ompt.caller)().0,
            kind: None,
            id: 0,
            task: std::ptr::null_mut(),
            target_task: std::ptr::null_mut(),
            spare: Cell::new(0),
            target_data: Cell::new(0),
            operation_id: Cell::new(0),
            open: Cell::new(None),
            privates: Vec::new(),
        }));
    }
    if let Some(scope) = &mut current {
        scope.observe(event);
        if let Event::End(..) | Event::Return(..) = event {
            current = scope.outer.take();
        }
    }
    CURRENT.set(ManuallyDrop::new(current));
}

impl Scope {
    fn observe(&mut self, event: Event<'_>) {
        match event {
            Event::Begin(kind, construct) => self.begin_construct(kind, construct),
            Event::End(..) => {
                let copies = self.privates.iter().map(|(_, copy)| copy.get());
                copies.filter(|copy| !copy.is_null()).for_each(|copy| self.instant(self.deletion(copy)));
                self.target(Endpoint::End);
            }
            Event::Created(mapping) => self.instant(self.allocation(mapping.host, mapping.device)),
            Event::Removed(mapping) => self.instant(self.deletion(mapping.device)),
            Event::Starting(work) if self.kind.is_some() => self.start(work.job),
            Event::Finished(work, timing) if self.kind.is_some() => self.finish(work.job, timing),
            Event::Call(routine) => {
                if let Some(operation) = self.of_routine(routine) {
                    self.begin(operation);
                }
            }
            Event::Return(_, outcome) => {
                if let (Outcome::Allocated(address), Some((operation, _))) = (outcome, self.open.get_mut()) {
                    operation.to.address = address.0 as usize;
                    lock(&self.device.blocks).insert(address);
                }
                self.end(None);
            }
            _ => {}
        }
    }

    fn begin_construct(&mut self, kind: ConstructKind, construct: &Construct<'_>) {
        let forms = match kind {
            ConstructKind::Target => [TargetKind::Target, TargetKind::TargetNowait],
            ConstructKind::Enter => [TargetKind::EnterData, TargetKind::EnterDataNowait],
            ConstructKind::Exit => [TargetKind::ExitData, TargetKind::ExitDataNowait],
            ConstructKind::Update => [TargetKind::Update, TargetKind::UpdateNowait],
        };
        (self.kind, self.id) = (Some(forms[usize::from(construct.nowait)]), new_id());
        [self.task, self.target_task] =
            self.tool.tasks().map(|data| if data.is_null() { self.spare.as_ptr() } else { data });
        let privates = construct.items.iter().filter(|item| item.role == Role::Private);
        self.privates.extend(privates.map(|item| (item.range(), Cell::default())));
        self.target(Endpoint::Begin);
    }

    /// A tool that uses the EMI form may name the construct itself.
    fn target_id(&self) -> Id {
        Some(self.target_data.get()).filter(|&id| id != 0).unwrap_or(self.id)
    }

    fn target(&self, endpoint: Endpoint) {
        let Some(kind) = self.kind else { return };
        let Self { caller, task, target_task, .. } = *self;
        let device = self.device.number;
        if let Some(callback) = self.tool.target_emi() {
            callback(kind, endpoint, device, task, target_task, self.target_data.as_ptr(), caller);
        } else if let Some(callback) = self.tool.target() {
            self.target_data.set(self.id);
            callback(kind, endpoint, device, task, self.id, caller);
        }
        // SAFETY: the task is running on this thread.
        let task = unsafe { *task };
        let target = TargetRecord { kind, endpoint, device, task, target: self.target_id(), caller };
        self.device.trace.record(code::TARGET, self.tool.time(Instant::now()), target.target, RecordBody { target });
    }

    fn start(&self, job: Job<'_>) {
        let operation = match job {
            Job::Kernel(geometry) => return self.submit(Endpoint::Begin, geometry.teams[0]),
            Job::Rect(rect) => self.copy(self.side(rect.to.first), self.side(rect.from.first), rect.bytes()),
            Job::Transfer(&[Op::Upload { to, from, len }]) => {
                let source = HostRange::new(from, len);
                if let Some((_, copy)) = self.privates.iter().find(|(private, _)| *private == source) {
                    copy.set(to);
                    self.instant(self.allocation(source, to));
                }
                self.copy(self.on_device(to), self.on_host(from), len)
            }
            Job::Transfer(&[Op::Download { to, from, len }]) => self.copy(self.on_host(to), self.on_device(from), len),
            Job::Transfer([Op::Store { to, word }]) => {
                self.copy(self.on_device(*to), self.on_host(HostAddr::of(word)), size_of_val(word))
            }
            Job::Transfer(_) => return,
        };
        self.begin(operation);
    }

    fn finish(&self, job: Job<'_>, timing: Timing) {
        let Job::Kernel(geometry) = job else { return self.end(Some(timing)) };
        self.submit(Endpoint::End, geometry.teams[0]);
        let kernel = KernelRecord {
            operation: self.operation_id.get(),
            requested_teams: geometry.teams[0],
            granted_teams: timing.teams,
            ended: self.tool.time(timing.ended),
        };
        let began = self.tool.time(timing.ended - timing.on_device());
        self.device.trace.record(code::SUBMIT, began, self.target_id(), RecordBody { kernel });
    }

    fn submit(&self, endpoint: Endpoint, teams: u32) {
        if endpoint == Endpoint::Begin {
            self.operation_id.set(new_id());
        }
        if let Some(callback) = self.tool.submit_emi() {
            callback(endpoint, self.target_data.as_ptr(), self.operation_id.as_ptr(), teams);
        } else if let (Endpoint::Begin, Some(callback)) = (endpoint, self.tool.submit()) {
            callback(self.target_id(), self.operation_id.get(), teams);
        }
    }

    fn instant(&self, operation: Operation) {
        self.begin(operation);
        self.end(None);
    }

    fn begin(&self, operation: Operation) {
        self.operation_id.set(new_id());
        self.data_op(Endpoint::Begin, operation);
        self.open.set(Some((operation, Instant::now())));
    }

    fn end(&self, timing: Option<Timing>) {
        let Some((operation, began)) = self.open.take() else { return };
        let times = timing.map_or_else(|| [began, Instant::now()], |it| [it.ended - it.on_device(), it.ended]);
        let [began, ended] = times.map(|instant| self.tool.time(instant));
        self.data_op(Endpoint::End, operation);
        let Operation { kind, from, to, bytes } = operation;
        let data = DataRecord {
            operation: self.operation_id.get(),
            kind,
            from: from.address,
            from_device: from.device,
            to: to.address,
            to_device: to.device,
            bytes,
            ended,
            caller: self.caller,
        };
        self.device.trace.record(code::DATA_OP, began, self.target_id(), RecordBody { data });
    }

    fn data_op(&self, endpoint: Endpoint, Operation { kind, from, to, bytes }: Operation) {
        // The plain form is called once. For an allocation that is at the end, when there is an address to give.
        let once = if kind == DataKind::Alloc { Endpoint::End } else { Endpoint::Begin };
        if let Some(callback) = self.tool.data_op_emi() {
            let (target, id) = (self.target_data.as_ptr(), self.operation_id.as_ptr());
            let address = if kind == DataKind::Alloc && endpoint == Endpoint::Begin { 0 } else { to.address };
            callback(
                endpoint,
                self.target_task,
                target,
                id,
                kind,
                from.address,
                from.device,
                address,
                to.device,
                bytes,
                self.caller,
            );
        } else if let Some(callback) = self.tool.data_op().filter(|_| endpoint == once) {
            callback(
                self.target_id(),
                self.operation_id.get(),
                kind,
                from.address,
                from.device,
                to.address,
                to.device,
                bytes,
                self.caller,
            );
        }
    }

    /// `None` for freeing a block that this device did not allocate.
    fn of_routine(&self, routine: Routine) -> Option<Operation> {
        let end = |endpoint| match endpoint {
            ferry_core::Address::Host(address) => self.on_host(address),
            ferry_core::Address::Device(device, address) => {
                Side { address: address.0 as usize, device: device.0 as c_int }
            }
        };
        let from_host =
            |kind, from, to, bytes| Operation { kind, from: self.on_host(from), to: self.on_device(to), bytes };
        Some(match routine {
            Routine::Allocate { len } => from_host(DataKind::Alloc, HostAddr::NULL, DeviceAddr::NULL, len),
            Routine::Free(address) => self.deletion(lock(&self.device.blocks).take(&address)?),
            Routine::Copy { to, from, len } | Routine::CopyShaped { to, from, len } => {
                self.copy(end(to), end(from), len)
            }
            Routine::Fill { to, len } => from_host(DataKind::Memset, HostAddr::NULL, to, len),
            Routine::Associate { host, device } => from_host(DataKind::Associate, host.begin, device, host.len()),
            Routine::Disassociate(host) => from_host(DataKind::Disassociate, host, DeviceAddr::NULL, 0),
        })
    }

    fn allocation(&self, host: HostRange, device: DeviceAddr) -> Operation {
        Operation {
            kind: DataKind::Alloc,
            from: self.on_host(host.begin),
            to: self.on_device(device),
            bytes: host.len(),
        }
    }

    fn deletion(&self, address: DeviceAddr) -> Operation {
        Operation { kind: DataKind::Delete, from: self.on_device(address), to: NOWHERE, bytes: 0 }
    }

    fn copy(&self, to: Side, from: Side, bytes: usize) -> Operation {
        Operation {
            kind: if from.device == self.host { DataKind::ToDevice } else { DataKind::FromDevice },
            from,
            to,
            bytes,
        }
    }

    fn side(&self, place: Place) -> Side {
        match place {
            Place::Host(address) => self.on_host(address),
            Place::Device(address) => self.on_device(address),
        }
    }

    fn on_host(&self, address: HostAddr) -> Side {
        Side { address: address.0, device: self.host }
    }

    fn on_device(&self, address: DeviceAddr) -> Side {
        Side { address: address.0 as usize, device: self.device.number }
    }
}
