//! Turns the accounts of waste into findings, and says for each list item what to change.

use std::cmp::Reverse;
use std::collections::HashMap;

use ferry_core::ConstructKind;
use serde::{Deserialize, Serialize};

use super::symbols::{Place, Symbols};
use super::units::{counted, size};
use crate::record::names::{Subject, SubjectId};
use crate::record::{Account, Recorder, Tally};

/// An implicit map is worth a word if it moves this much for each launch.
const MUCH_BYTES: u64 = 16 << 10;
/// A directive that has copied this often is taken to be in a loop.
const LOOP_STEPS: u64 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
pub enum Kind {
    DuplicateTransfer,
    RoundTrip,
    RepeatedAllocation,
    UnusedTransfer,
    UnusedAllocation,
    ImplicitMap,
}

impl From<Kind> for &str {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::DuplicateTransfer => "duplicate transfer",
            Kind::RoundTrip => "round trip",
            Kind::RepeatedAllocation => "repeated allocation",
            Kind::UnusedTransfer => "unused transfer",
            Kind::UnusedAllocation => "unused allocation",
            Kind::ImplicitMap => "implicit map",
        }
    }
}

impl TryFrom<String> for Kind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        use Kind::*;
        let all = [DuplicateTransfer, RoundTrip, RepeatedAllocation, UnusedTransfer, UnusedAllocation, ImplicitMap];
        all.into_iter()
            .find(|&kind| <&str>::from(kind) == text)
            .ok_or_else(|| format!("{text:?} is no kind of finding"))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    #[serde(flatten)]
    pub wasted: Tally,
    pub detail: String,
}

impl Finding {
    /// The detail without its figures.
    pub fn what(&self) -> &str {
        self.detail.split_once(") ").map_or("moved it though no clause names it", |(_, what)| what)
    }

    /// Adds the same finding of another rank.
    pub fn absorb(&mut self, other: &Self) {
        self.wasted += other.wasted;
        let noun = self.detail.split_once(" (").and_then(|(counts, _)| counts.rsplit(' ').next()).unwrap_or("launches");
        let (noun, bytes) = (noun.trim_end_matches('s'), size(self.wasted.bytes));
        self.detail = format!("{} {noun}s ({bytes}) {}", self.wasted.count, self.what());
    }
}

/// All that is wrong with one list item of one directive, and the one change that mends it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Advice {
    pub variable: String,
    pub place: Place,
    #[serde(rename = "nanoseconds")]
    pub nanos: u64,
    pub findings: Vec<Finding>,
    pub help: String,
    /// The loop whose data region would mend it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<Place>,
}

impl Advice {
    pub fn help_text(&self) -> String {
        self.region
            .as_ref()
            .map_or_else(|| self.help.clone(), |place| format!("add the data region for the loop at {place}"))
    }
}

/// How some storage is used, over all directives and under all its names.
#[derive(Clone, Copy, Default)]
struct Needs {
    upload: bool,
    /// The host changes it between uploads, or wants a kernel's changes undone.
    refresh: bool,
    download: bool,
}

/// Ranked by the time that following each would save.
pub fn gather(
    recorder: &Recorder,
    symbols: &Symbols,
    families: &[usize],
    mended: &HashMap<SubjectId, Place>,
) -> Vec<Advice> {
    let ledger = || recorder.names.subjects.all().iter().zip(&recorder.waste.accounts);
    let mut needs = vec![Needs::default(); families.len()];
    for (subject, account) in ledger() {
        let needs = &mut needs[families[subject.variable as usize]];
        needs.upload |= account.uploads.count
            > account.unused_uploads.count.max(duplicates(recorder, account).count + account.sent_back.count);
        needs.refresh |= account.refreshes || account.overwritten;
        needs.download |= account.downloads.count > if_regular(account.came_back, account).count;
    }
    let advise = |((subject, account), id): ((&Subject, &Account), SubjectId)| {
        let findings = findings(recorder, symbols, subject, account);
        let nanos = saving(&findings, account)?;
        let expression = subject.expression.map(|number| &recorder.names.expressions[number]);
        let variable = expression.unwrap_or(&symbols.variables[subject.variable as usize]).clone();
        let place = symbols.sites[subject.site as usize].clone();
        let has = |kind| findings.iter().any(|finding| finding.kind == kind);
        let wording = Wording { item: expression.map_or("...", |it| it), fortran: symbols.is_fortran(&place), subject };
        let help = wording.help(has, account, needs[families[subject.variable as usize]]);
        let help = if *super::IS_OPENACC { ferry_symbols::openacc::reword(&help, wording.fortran) } else { help };
        // A region would only hide what no kernel needs, and does not stop an `update` or `always`.
        let is_own = has(Kind::UnusedTransfer) || has(Kind::UnusedAllocation) || subject.always;
        let region = mended.get(&id).filter(|_| !is_own && subject.construct != Some(ConstructKind::Update)).cloned();
        Some(Advice { variable, place, nanos, findings, help, region })
    };
    let mut advice: Vec<_> = ledger().zip(0..).filter_map(advise).collect();
    advice.sort_by_key(|advice| Reverse(advice.nanos));
    advice
}

/// `None` without findings. An implicit map's copies are those of the other findings, and can be saved only once.
fn saving(findings: &[Finding], account: &Account) -> Option<u64> {
    let longest = findings.iter().map(|finding| finding.wasted.nanos).max()?;
    let sum: u64 = findings.iter().filter(|it| it.kind != Kind::ImplicitMap).map(|it| it.wasted.nanos).sum();
    let spent = account.uploads.nanos + account.downloads.nanos + account.repeated_allocations.nanos;
    Some(sum.min(spent).max(longest))
}

/// A kernel that happens to change nothing now and then is no reason to stop fetching its results.
fn if_regular(downloads: Tally, account: &Account) -> Tally {
    if downloads.count >= 2 && 2 * downloads.count >= account.downloads.count { downloads } else { Tally::default() }
}

/// The first or the last step of a loop often makes a copy that only the others need. That is no reason to change it.
fn unless_lone(uploads: Tally, account: &Account) -> Tally {
    if uploads.count == 1 && account.uploads.count >= LOOP_STEPS { Tally::default() } else { uploads }
}

fn duplicates(recorder: &Recorder, account: &Account) -> Tally {
    let mut duplicates = account.duplicate_uploads;
    let spared = account.resent.iter().filter(|&(&sender, _)| !recorder.waste.accounts[sender as usize].overwritten);
    spared.for_each(|(_, &tally)| duplicates += tally);
    duplicates
}

fn findings(recorder: &Recorder, symbols: &Symbols, subject: &Subject, account: &Account) -> Vec<Finding> {
    let fetched_at = account.fetched_by.map(|by| &symbols.sites[recorder.names.subjects[by].site as usize]);
    let sent_back_text =
        format!("sent back, unchanged, what was fetched at {}", fetched_at.unwrap_or(&Place::default()));
    let (refetched, came_back) =
        (if_regular(account.duplicate_downloads, account), if_regular(account.came_back, account));
    let [resent, sent_back, unused] =
        [duplicates(recorder, account), account.sent_back, account.unused_uploads].map(|it| unless_lone(it, account));

    let (uploads, downloads) = ((account.uploads, "upload"), (account.downloads, "download"));
    let allocations = (account.allocations, "allocation");
    let candidates = [
        (Kind::DuplicateTransfer, resent, uploads, "sent bytes that the device already had"),
        (Kind::DuplicateTransfer, refetched, downloads, "fetched bytes that the host already had"),
        (Kind::RoundTrip, sent_back, uploads, &sent_back_text),
        (Kind::RoundTrip, came_back, downloads, "fetched, unchanged, what the host had sent"),
        (Kind::RepeatedAllocation, account.repeated_allocations, allocations, "made again what had been freed"),
        (Kind::UnusedTransfer, unused, uploads, "sent bytes that no kernel got to see"),
        (Kind::UnusedAllocation, account.unused_allocations, allocations, "made storage that no kernel used"),
    ];
    let found = candidates.into_iter().filter(|(_, wasted, ..)| wasted.count != 0);
    let found = found.map(|(kind, wasted, (all, noun), what)| {
        let detail = format!("{} of {} ({}) {what}", wasted.count, counted(all.count, noun), size(wasted.bytes));
        Finding { kind, wasted, detail }
    });
    let mut findings: Vec<_> = found.chain(implicit_map(subject, account)).collect();
    findings.sort_by_key(|finding| Reverse(finding.wasted.nanos));
    findings
}

fn implicit_map(subject: &Subject, account: &Account) -> Option<Finding> {
    let (launches, mut moved) = (account.allocations.count, account.uploads);
    moved += account.downloads;
    let each =
        moved.bytes.checked_div(launches).filter(|&each| subject.implicit && launches >= 2 && each >= MUCH_BYTES)?;
    let wasted = Tally { count: launches - 1, bytes: moved.bytes - each, nanos: moved.nanos - moved.nanos / launches };
    let detail = format!("no clause names it, so each of {launches} launches moved {}", size(each));
    Some(Finding { kind: Kind::ImplicitMap, wasted, detail })
}

/// What the advice for one subject is written with.
struct Wording<'a> {
    item: &'a str,
    fortran: bool,
    subject: &'a Subject,
}

impl Wording<'_> {
    fn help(&self, has: impl Fn(Kind) -> bool, account: &Account, needs: Needs) -> String {
        let item = self.item;
        let never_used = has(Kind::UnusedAllocation) && account.unused_allocations.count == account.allocations.count;
        let never_read = has(Kind::UnusedTransfer) && account.unused_uploads.count == account.uploads.count;
        let only_unused = !(has(Kind::DuplicateTransfer) || has(Kind::RoundTrip) || has(Kind::RepeatedAllocation));
        let is_upload = account.uploads.count != 0;
        match self.subject.construct {
            None if never_used => "remove this omp_target_alloc".into(),
            None if account.allocations.count != 0 => "allocate the block once, and keep it for all its uses".into(),
            None if never_read => "remove this copy".into(),
            None if only_unused => "make this copy only when a kernel will read the data".into(),
            None => "keep the data on the device, and copy it only when it has changed".into(),
            Some(_) if never_used => format!("remove {item} from this `map` clause, and from any that releases it"),
            Some(ConstructKind::Update) => {
                let (motion, changer) = if is_upload { ("to", "the host") } else { ("from", "a kernel") };
                let when =
                    if only_unused { "a kernel will read it".into() } else { format!("{changer} has changed it") };
                format!("remove this `target update {motion}({item})`, or run it only when {when}")
            }
            Some(_) if self.subject.private => {
                format!("if the region only reads it, drop `firstprivate`;\n{}", self.enclose("to"))
            }
            Some(_) if self.subject.always && !has(Kind::RepeatedAllocation) => {
                format!("drop `always`, and use `target update` on {item} where it has changed")
            }
            Some(_) if never_read && only_unused => format!("write `map(alloc: {item})` here"),
            Some(_) if only_unused && !has(Kind::ImplicitMap) => format!("map {item} only when a kernel will use it"),
            Some(ConstructKind::Exit) => {
                format!("no kernel changes it: write `map(to: {item})`, or `release` on `exit data`")
            }
            Some(_) => self.keep_on_device(needs),
        }
    }

    fn keep_on_device(&self, needs: Needs) -> String {
        let mut help = self.enclose(match (needs.upload, needs.download) {
            (true, true) => "tofrom",
            (true, false) => "to",
            (false, true) => "from",
            (false, false) => "alloc",
        });
        if needs.refresh {
            help += &format!(";\nadd `target update to({})` where the device needs the host's values again", self.item);
        }
        if needs.download {
            help += &format!(";\nadd `target update from({})` if the host reads it between them", self.item);
        }
        help
    }

    fn enclose(&self, map_type: &str) -> String {
        let sentinel = if self.fortran { "!$omp" } else { "#pragma omp" };
        format!("put `{sentinel} target data map({map_type}: {})` around the regions that use it", self.item)
    }
}
