//! The work of queues: kernels and copies.

use std::time::Instant;

use ferry_core::{Job, Motion, Timing};
use ferry_device::{DeviceAddr, DeviceNum, Op, Rect};
use ferry_model::{HostRange, MapFlags};

use super::memory::Reach;
use super::memory::{Audit, Fingerprint};
use super::names::{SubjectId, entry};
use super::scope::Working;
use super::timeline::{Label, Track};
use super::waste::{Copying, Evidence, MIN_BYTES, Transfer};
use super::{Direction, Recorder, Tally, nanos};

/// The time of a batch is shared by bytes, and each step counts as this many more.
const STEP_BYTES: usize = 256;

/// A copy whose destination may or may not still hold what it last did.
pub struct Doubt {
    /// Its place in the batch.
    pub step: usize,
    pub transfer: Transfer,
    pub expected: Fingerprint,
}

/// One copy or fill.
#[derive(Clone, Copy)]
struct Step {
    direction: Direction,
    /// Empty if the host has no part in it. Of a rectangle, the first row.
    host: HostRange,
    device: DeviceAddr,
    bytes: usize,
}

impl Step {
    fn of_op(op: &Op) -> Option<Self> {
        let (direction, host, device, bytes) = match *op {
            Op::Upload { to, from, len } => (Direction::Upload, HostRange::new(from, len), to, len),
            Op::Download { to, from, len } => (Direction::Download, HostRange::new(to, len), from, len),
            Op::Move { to, len, .. } | Op::Fill { to, len, .. } => (Direction::Within, HostRange::default(), to, len),
            Op::Store { .. } | Op::Holds { .. } | Op::Undefined { .. } => return None,
        };
        Some(Self { direction, host, device, bytes })
    }

    fn of_rect(rect: &Rect) -> Option<Self> {
        let row = Self::of_op(&Op::copy(rect.to.first, rect.from.first, rect.width)?)?;
        Some(Self { bytes: rect.bytes(), ..row })
    }

    /// The steps of a job, each with its place in the batch.
    fn all(job: Job<'_>) -> impl Iterator<Item = (usize, Self)> + Clone {
        let (batch, rect) = match job {
            Job::Transfer(batch) => (batch, None),
            Job::Rect(rect) => (&[][..], Self::of_rect(rect)),
            Job::Kernel(_) => (&[][..], None),
        };
        batch.iter().map(Self::of_op).chain([rect]).enumerate().filter_map(|(index, step)| Some((index, step?)))
    }

    /// As a transfer whose content is worth a look.
    fn transfer(self) -> Option<Transfer> {
        let motion = if self.direction == Direction::Upload { Motion::ToDevice } else { Motion::FromDevice };
        (self.bytes >= MIN_BYTES && self.bytes == self.host.len()).then_some(Transfer {
            motion,
            host: self.host,
            device: self.device,
        })
    }
}

impl Recorder {
    /// Whether this thread's copies are to be looked at. Those that load an image have no scope.
    fn inspects(&mut self) -> bool {
        self.seeks_waste && self.scopes.current().is_some_and(|scope| !scope.copies_between_devices())
    }

    fn subject_of(&mut self, device: DeviceNum, step: Step) -> Option<SubjectId> {
        let flags = if step.direction == Direction::Upload { MapFlags::TO } else { MapFlags::FROM };
        self.subject(device, step.host, step.device, flags)
    }

    /// The work is about to start. Returns the steps whose destinations should be looked at first.
    pub fn start(&mut self, device: DeviceNum, queue: u32, job: Job<'_>) -> Vec<Doubt> {
        let since = self.scopes.current().and_then(|scope| scope.launched.take()).unwrap_or_else(Instant::now);
        let mut doubts = Vec::new();
        if !matches!(job, Job::Kernel(_)) && self.inspects() {
            doubts.extend(Step::all(job).filter_map(|(index, step)| {
                let (transfer, id) = (step.transfer()?, self.subject_of(device, step)?);
                let copying = Copying { device, transfer, id, subject: self.names.subjects[id] };
                let expected = self.waste.doubt(entry(&mut self.memories, device.0), copying)?;
                Some(Doubt { step: index, transfer, expected })
            }));
        }
        if let Some(scope) = self.scopes.current() {
            let label = match job {
                Job::Kernel(_) => scope.kernel.map(Label::Kernel),
                _ => Step::all(job).next().map(|(_, step)| Label::Copy(step.direction, None)),
            };
            scope.working = label.map(|label| Working { queue: Track::Queue(device, queue), label, since });
            scope.lists.evidence.clear();
        }
        doubts
    }

    /// The work has ended. Returns when the profiler first heard of it.
    pub fn stop(&mut self) -> Option<Instant> {
        self.scopes.current()?.working.take().map(|working| working.since)
    }

    /// The steps whose bytes have yet to be fingerprinted.
    pub fn unseen(&mut self, job: Job<'_>) -> Vec<(usize, HostRange)> {
        let inspects = self.inspects();
        let Some(scope) = self.scopes.current().filter(|_| inspects) else { return Vec::new() };
        let unseen =
            |&(index, _): &(usize, Step)| scope.lists.evidence.get(index).is_none_or(|it| it.content.is_none());
        Step::all(job).filter(unseen).filter_map(|(index, step)| Some((index, step.transfer()?.host))).collect()
    }

    pub fn keep_evidence(&mut self, evidence: Vec<(usize, Evidence)>) {
        let Some(scope) = self.scopes.current() else { return };
        for (index, new) in evidence {
            let kept = entry(&mut scope.lists.evidence, index as u32);
            *kept = Evidence { content: new.content.or(kept.content), intact: new.intact.or(kept.intact) };
        }
    }

    pub fn finish_copy(&mut self, device: DeviceNum, queue: u32, job: Job<'_>, timing: Timing) {
        let (inspects, took) = (self.inspects(), nanos(timing.on_device()));
        let Some(scope) = self.scopes.current() else { return };
        let between_devices = scope.copies_between_devices();
        let weight: usize = Step::all(job).map(|(_, step)| step.bytes + STEP_BYTES).sum();
        if weight == 0 {
            return;
        }
        scope.elsewhere += took;
        let evidence = std::mem::take(&mut scope.lists.evidence);
        let (mut label, mut bytes) = (None, 0);
        for (index, step) in Step::all(job) {
            let Some(id) = self.subject_of(device, step) else { continue };
            let subject = self.names.subjects[id];
            let share = |whole: u64| (whole as f64 * (step.bytes + STEP_BYTES) as f64 / weight as f64) as u64;
            let direction = if between_devices { Direction::Within } else { step.direction };
            // A copy between devices may pass through the host. Its bytes count once, as they arrive.
            let leaving = between_devices && step.direction == Direction::Download;
            let tally = Tally::one(step.bytes, share(took));
            entry(&mut self.traffic, subject.variable)[direction as usize] +=
                if leaving { Tally { nanos: tally.nanos, ..Tally::default() } } else { tally };
            let own = Label::Copy(direction, Some(subject.variable));
            label = Some(if label.is_none_or(|label| label == own) { own } else { Label::Copy(direction, None) });
            bytes += step.bytes as u64;

            let memory = entry(&mut self.memories, device.0);
            let evidence = evidence.get(index).copied().unwrap_or_default();
            if let Some((transfer, content)) = step.transfer().zip(evidence.content).filter(|_| inspects) {
                // Mending it would save the host's whole wait, and not only the device's time.
                let cost = Tally::one(step.bytes, share(nanos(timing.on_host())));
                let copying = Copying { device, transfer, id, subject };
                self.waste.copied(memory, copying, evidence, cost);
                self.follow_copy(copying, content, cost);
            } else if step.direction != Direction::Download {
                let has_gaps = matches!(job, Job::Rect(_));
                self.waste.written(memory, step.device, if has_gaps { 0 } else { step.bytes });
            }
        }
        if let Some(label) = label {
            self.add_span(Track::Queue(device, queue), timing.ended - timing.on_device()..timing.ended, label, bytes);
        }
    }

    /// Returns the uploads that the kernel is suspected of leaving alone.
    pub fn finish_kernel(&mut self, device: DeviceNum, queue: u32, timing: Timing) -> Vec<Audit> {
        let mut audits = Vec::new();
        let Some(scope) = self.scopes.current() else { return audits };
        let Some(kernel) = scope.kernel else { return audits };
        let took = timing.on_device();
        scope.elsewhere += nanos(took);
        self.kernels[kernel as usize].nanos += nanos(took);
        if self.seeks_waste {
            let memory = entry(&mut self.memories, device.0);
            memory.epoch += 1;
            scope.expose(memory);
            let items = &scope.lists.items;
            for mapping in &items.mappings {
                let Some(block) = memory.holding(mapping.device) else { continue };
                audits.extend(self.waste.audit(block));
                if block.reach == Reach::Nobody && items.kernel_refers_to(mapping.host) {
                    memory.widen_reach(mapping.device, Reach::Kernels);
                }
            }
        }
        self.add_span(Track::Queue(device, queue), timing.ended - took..timing.ended, Label::Kernel(kernel), 0);
        audits
    }
}
