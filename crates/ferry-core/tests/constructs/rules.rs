//! Random sequences of constructs, run on the core and on the [model](crate::model) side by side.
//!
//! Before each construct, and in each kernel, every data word gets a value that it has never had. So a copy too many
//! shows as surely as one too few.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use ferry_core::{ConstructKind, Environment};
use ferry_device::testing::MemoryDevice;
use ferry_device::{Device, DeviceAddr};
use ferry_model::MapFlags;
use ferry_model::{Dimension, HostAddr, HostRange, Item, Role, Strided};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::directive::{Directive, Worker, environment};
use crate::model::{Clause, Model, Refused, Word};

const WORDS: usize = 64;
/// The words that may hold pointers.
const POINTERS: [usize; 4] = [0, 2, 9, 18];
const WORD: usize = size_of::<u64>();

#[derive(Debug, Clone)]
enum Step {
    Map(ConstructKind, Vec<Clause>),
    Update { first: usize, count: usize, step: usize, flags: MapFlags },
}

/// Sections are drawn so that they often nest or coincide, and sometimes cross.
fn words() -> impl Strategy<Value = Range<usize>> {
    let aligned = (0..3_usize, 0..24_usize).prop_map(|(power, word)| (word & !((2 << power) - 1), 2 << power));
    let large = Just((24, WORDS - 24));
    prop_oneof![8 => aligned, 2 => (0..28_usize, 0..4_usize), 1 => large].prop_map(|(start, len)| start..start + len)
}

fn sometimes(flag: MapFlags, chance: f64) -> impl Strategy<Value = MapFlags> {
    prop::bool::weighted(chance).prop_map(move |set| if set { flag } else { MapFlags::empty() })
}

fn clause(kind: ConstructKind) -> impl Strategy<Value = Clause> {
    let delete = if kind == ConstructKind::Exit { 0.2 } else { 0.0 };
    let flags = [(MapFlags::TO, 0.6), (MapFlags::FROM, 0.6), (MapFlags::ALWAYS, 0.2), (MapFlags::DELETE, delete)];
    let rare = [(MapFlags::PRESENT, 0.05), (MapFlags::HOLD, 0.1), (MapFlags::IMPLICIT, 0.15)];
    let flags: Vec<_> = flags.into_iter().chain(rare).map(|(flag, chance)| sometimes(flag, chance)).collect();
    let pointer = prop::option::weighted(0.3, (prop::sample::select(&POINTERS[..]), sometimes(MapFlags::MEMBER, 0.5)));
    (words(), 0..3_usize, flags, pointer).prop_map(|(words, offset, flags, pointer)| {
        let mut flags: MapFlags = flags.into_iter().collect();
        if flags.contains(MapFlags::DELETE) {
            flags -= MapFlags::HOLD;
        }
        match pointer.filter(|_| !words.is_empty()) {
            Some((pointer, encoding)) => {
                let flags = (flags | encoding) - MapFlags::IMPLICIT;
                Clause { base: words.start.saturating_sub(offset), words, flags, pointer: Some(pointer) }
            }
            None => Clause { base: words.start, words, flags, pointer: None },
        }
    })
}

/// A section that is a member comes with an item for its pointer.
fn with_pointers(clauses: &[Clause]) -> Vec<Clause> {
    let holder = |clause: &Clause| {
        let word = clause.pointer.filter(|_| clause.flags.contains(MapFlags::MEMBER))?;
        let flags = MapFlags::IMPLICIT | clause.flags & MapFlags::HOLD;
        Some(Clause { base: word, words: word..word + 1, flags, pointer: None })
    };
    clauses.iter().flat_map(|clause| holder(clause).into_iter().chain([clause.clone()])).collect()
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let map = |kind| prop::collection::vec(clause(kind), 1..5).prop_map(move |clauses| Step::Map(kind, clauses));
    let motion = (prop::sample::select(&[MapFlags::TO, MapFlags::FROM][..]), sometimes(MapFlags::PRESENT, 0.1));
    let update = (0..28_usize, 1..6_usize, 1..4_usize, motion).prop_map(|(first, count, step, (motion, present))| {
        Step::Update { first, count, step, flags: motion | present }
    });
    let step = prop_oneof![map(ConstructKind::Enter), map(ConstructKind::Exit), map(ConstructKind::Target), update];
    prop::collection::vec(step, 1..24)
}

/// The steps in a loop, with each region and update in a loop of its own, so that plans are cached, run and
/// outdated.
fn looped_steps() -> impl Strategy<Value = Vec<Step>> {
    steps().prop_map(|steps| {
        let times =
            |step: &Step| if matches!(step, Step::Map(ConstructKind::Enter | ConstructKind::Exit, _)) { 1 } else { 5 };
        let body = steps.iter().take(8).flat_map(|step| std::iter::repeat_n(step.clone(), times(step)));
        body.clone().chain(body).collect()
    })
}

/// One mapping of the real table, in the model's terms.
#[derive(Debug, Clone, PartialEq)]
struct Row {
    words: Range<usize>,
    counts: (u32, u32),
    device: DeviceAddr,
}

#[derive(Debug, Default)]
struct Snapshot {
    rows: Vec<Row>,
    contents: Vec<u64>,
    arguments: Vec<u64>,
}

impl Snapshot {
    fn translate(&self, word: usize, mapped: usize) -> u64 {
        let row = self.rows.iter().find(|row| row.words.contains(&mapped));
        row.map_or(0, |row| (row.device + word.wrapping_sub(row.words.start).wrapping_mul(WORD)).0)
    }

    fn compare(&self, model: &Model) {
        let real: Vec<_> = self.rows.iter().map(|row| (row.words.clone(), row.counts)).collect();
        assert_eq!(real, Vec::from_iter(model.mappings.iter().map(|it| (it.words.clone(), (it.dynamic, it.hold)))));
        for word in self.rows.iter().flat_map(|row| row.words.clone()) {
            agree("device", word, self.contents[word], model.device[word]);
        }
    }
}

fn agree(side: &str, word: usize, real: u64, model: Word) {
    assert_eq!(real, model.unwrap_or(real), "{side} word {word}");
}

fn fresh_value(time: u64, word: usize) -> u64 {
    time * 1000 + word as u64
}

/// The host's memory and one device, as kernels see them too.
struct Machine {
    host: Vec<Cell<u64>>,
    device: MemoryDevice,
    environment: Arc<Environment>,
    pooled: bool,
    time: Cell<u64>,
    in_kernel: RefCell<Option<Snapshot>>,
}

thread_local!(static MACHINE: RefCell<Option<Rc<Machine>>> = const { RefCell::new(None) });

fn kernel(_: &MemoryDevice, arguments: &[u64]) {
    let machine = MACHINE.with_borrow(Clone::clone).unwrap();
    machine.in_kernel.replace(Some(Snapshot { arguments: arguments.to_vec(), ..machine.snapshot() }));
    machine.stir_device(machine.time.get() + 2);
}

impl Machine {
    fn address(&self, word: usize) -> HostAddr {
        HostAddr::of(self.host.as_ptr()) + word * WORD
    }

    fn rows(&self) -> Vec<Row> {
        let word = |address: HostAddr| address.since(self.address(0)) / WORD;
        let row = |it: ferry_core::MappingView| Row {
            words: word(it.host.begin)..word(it.host.end),
            counts: (it.counts.dynamic, it.counts.hold),
            device: it.device,
        };
        self.environment.mappings().into_iter().map(row).collect()
    }

    fn device_words(&self) -> impl Iterator<Item = (usize, DeviceAddr)> {
        self.rows().into_iter().flat_map(|row| row.words.zip((0..).map(move |index| row.device + index * WORD)))
    }

    fn snapshot(&self) -> Snapshot {
        let mut contents = vec![0; WORDS];
        for (word, address) in self.device_words() {
            contents[word] = u64::from_le_bytes(self.device.read(address, WORD).try_into().unwrap());
        }
        Snapshot { rows: self.rows(), contents, arguments: Vec::new() }
    }

    fn stir_device(&self, time: u64) {
        for (word, address) in self.device_words().filter(|(word, _)| !POINTERS.contains(word)) {
            self.device.write(address, &fresh_value(time, word).to_le_bytes());
        }
    }
}

struct Trial {
    machine: Rc<Machine>,
    worker: Worker,
    model: Model,
}

impl Trial {
    fn new(synchronous: bool, nowait: bool, largest: Option<usize>) -> Self {
        let device = MemoryDevice::new(64 << 20, synchronous);
        let environment = environment(device.clone(), largest);
        let mut worker = Worker::new(&environment, MemoryDevice::kernel(kernel));
        worker.nowait = nowait;
        let (host, time, in_kernel) = (vec![Cell::new(0); WORDS], Cell::new(0), RefCell::default());
        let machine = Rc::new(Machine { host, device, environment, pooled: largest.is_none(), time, in_kernel });
        MACHINE.set(Some(Rc::clone(&machine)));
        Self { machine, worker, model: Model::new(WORDS) }
    }

    fn stir_model_device(&mut self, time: u64) {
        for word in (0..WORDS).filter(|word| !POINTERS.contains(word)) {
            self.model.device[word] = Some(fresh_value(time, word));
        }
    }

    /// Gives all data new values, and runs the step on the core.
    fn attempt(&mut self, step: &Step) -> ferry_core::Result<()> {
        let machine = Rc::clone(&self.machine);
        let time = machine.time.get();
        machine.stir_device(time);
        self.stir_model_device(time);
        machine.host.iter().enumerate().for_each(|(word, cell)| cell.set(fresh_value(time + 1, word)));

        let (at, mut directive) = (|word| machine.address(word), Directive::default());
        let kind = match *step {
            Step::Map(kind, ref clauses) => {
                for &Clause { base, ref words, flags, pointer } in clauses {
                    let section =
                        Item::new(HostRange::new(at(words.start), words.len() * WORD), flags | MapFlags::ARGUMENT);
                    let section = Item { base: at(base), ..section };
                    pointer.inspect(|&pointer| machine.host[pointer].set(at(base).0 as u64));
                    directive = match pointer.map(at) {
                        Some(slot) if flags.contains(MapFlags::MEMBER) => directive
                            .section(slot, WORD, MapFlags::IMPLICIT | flags & MapFlags::HOLD)
                            .item(Item { slot, ..section }),
                        Some(slot) => {
                            let attach =
                                Item { role: Role::Attach, flags: MapFlags::ATTACH, len: WORD, slot, ..section };
                            directive.item(section).item(attach)
                        }
                        None => directive.item(section),
                    };
                }
                kind
            }
            Step::Update { first, count, step, flags } => {
                let every = Dimension { count, stride: step * WORD };
                directive = match step {
                    1 => directive.section(at(first), count * WORD, flags),
                    _ => directive.strided(flags, Strided::new(at(first), WORD, [every]).unwrap()),
                };
                ConstructKind::Update
            }
        };
        self.model.host = machine.host.iter().map(|cell| Some(cell.get())).collect();
        // SAFETY: every item lies in the machine's cells.
        unsafe { self.worker.run(kind, &directive) }
    }

    /// Runs the step on the model, and compares.
    fn follow(&mut self, step: &Step, outcome: ferry_core::Result<()>) {
        let (machine, after) = (Rc::clone(&self.machine), self.machine.snapshot());
        let expected = match *step {
            Step::Map(ConstructKind::Target, ref clauses) => self.follow_target(clauses),
            Step::Map(ConstructKind::Exit, ref clauses) => self.model.exit(&with_pointers(clauses)),
            Step::Map(_, ref clauses) => self.model.enter(&with_pointers(clauses), |a, b| after.translate(a, b)),
            Step::Update { first, count, step, flags } => {
                self.model.update(&Vec::from_iter((first..).step_by(step).take(count)), flags)
            }
        };
        assert_eq!(outcome.is_ok(), expected.is_ok(), "{outcome:?}");
        after.compare(&self.model);
        (0..WORDS).for_each(|word| agree("host", word, machine.host[word].get(), self.model.host[word]));
        machine.time.update(|time| time + 3);
    }

    fn follow_target(&mut self, clauses: &[Clause]) -> Result<(), Refused> {
        let (seen, all) = (self.machine.in_kernel.take().unwrap_or_default(), with_pointers(clauses));
        self.model.enter(&all, |word, mapped| seen.translate(word, mapped))?;
        seen.compare(&self.model);
        let argument = |clause: &Clause| match self.model.find(clause) {
            Some(mapping) => seen.translate(clause.base, self.model.mappings[mapping].words.start),
            None => self.machine.address(clause.base).0 as u64,
        };
        assert_eq!(seen.arguments, Vec::from_iter(clauses.iter().map(argument)));
        self.stir_model_device(self.machine.time.get() + 2);
        self.model.exit(&all)
    }

    /// Makes each of the step's device operations fail in turn, and returns the outcome of the attempt in which none did.
    fn attempt_until_nothing_fails(&mut self, step: &Step) -> ferry_core::Result<()> {
        let (machine, mut nth) = (Rc::clone(&self.machine), 0);
        let state = || (machine.rows(), (!machine.pooled).then(|| machine.device.held()));
        loop {
            let before = state();
            nth += 1;
            machine.device.fail_call(nth);
            let outcome = self.attempt(step);
            if machine.device.fail_call(0) {
                return outcome;
            }
            let error = outcome.expect_err("a failure is reported").to_string();
            assert!(error.contains("injected failure") && error.contains("device 0"), "{error}");
            assert_eq!(state(), before, "after operation {nth} failed");
            machine.in_kernel.take();
        }
    }

    /// Runs the steps whose outcome OpenMP specifies, unmaps what is left, and checks that nothing has leaked.
    fn run(mut self, steps: &[Step], attempt: fn(&mut Self, &Step) -> ferry_core::Result<()>) {
        for step in steps {
            if !matches!(step, Step::Map(_, clauses) if !self.model.specifies(&with_pointers(clauses))) {
                let outcome = attempt(&mut self, step);
                self.follow(step, outcome);
            }
        }
        while let Some(mapping) = self.model.mappings.first().cloned() {
            let flags = if mapping.dynamic == 0 { MapFlags::HOLD } else { MapFlags::DELETE };
            let clause = Clause { base: mapping.base, words: mapping.words, flags, pointer: None };
            let step = Step::Map(ConstructKind::Exit, vec![clause]);
            let outcome = self.attempt(&step);
            self.follow(&step, outcome);
        }
        self.worker.retire();
        assert_eq!(self.machine.device.held(), 0);
    }
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config(500))]

    #[test]
    fn constructs_follow_the_rules(steps in steps(), synchronous: bool, nowait: bool, pooled: bool) {
        Trial::new(synchronous, nowait, (!pooled).then_some(0)).run(&steps, Trial::attempt);
    }

    #[test]
    fn a_failed_construct_changes_nothing_and_can_be_repeated(steps in steps(), synchronous: bool, nowait: bool) {
        Trial::new(synchronous, nowait, Some(0)).run(&steps, Trial::attempt_until_nothing_fails);
    }
}

proptest! {
    #![proptest_config(config(1000))]

    #[test]
    fn repeated_constructs_follow_the_rules_too(steps in looped_steps(), failing: bool) {
        Trial::new(true, false, None).run(&steps, if failing { Trial::attempt_until_nothing_fails } else { Trial::attempt });
    }
}

#[test]
fn a_routine_reports_each_failure_of_its_devices() {
    use ferry_core::{Endpoint, copy, fill};

    for failing in 0..2 {
        let mut nth = 0;
        loop {
            let devices = [true, false].map(|synchronous| MemoryDevice::new(1 << 20, synchronous));
            assert!(!devices[0].connect(&devices[1]));
            let [first, second] = devices.clone().map(|device| environment(device, Some(0)));
            nth += 1;
            devices[failing].fail_call(nth);
            let blocks = [first.allocate(100), second.allocate(100)];
            // SAFETY: both blocks have the length that is filled and copied.
            let outcome = blocks[0].clone().and_then(|from| unsafe {
                fill(Endpoint::Device(&first, from), 7, 100)?;
                let to = blocks[1].clone()?;
                copy(Endpoint::Device(&second, to), Endpoint::Device(&first, from), 100)?;
                Ok(devices[1].read(to, 100))
            });
            for (environment, block) in [first, second].iter().zip(blocks) {
                block.into_iter().for_each(|block| environment.free(block).unwrap());
            }
            assert_eq!(devices.each_ref().map(MemoryDevice::held), [0, 0]);
            if devices[failing].fail_call(0) {
                assert_eq!(outcome.unwrap(), [7; 100]);
                break;
            }
            assert!(outcome.unwrap_err().to_string().contains("injected failure"));
        }
        assert!(nth > 3);
    }
}
