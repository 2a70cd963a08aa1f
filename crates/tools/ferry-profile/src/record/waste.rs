//! Decides which copies and allocations were needless.
//!
//! For each host range that has been copied, a device remembers the fingerprint that both sides then had. A later copy
//! of that range with the same fingerprint is suspect, and is waste if its destination has not changed meanwhile.
//! Sending the same start values to a kernel that overwrites them is no waste, so where a kernel may have written,
//! the device is looked at: before the copy if the block still exists, and otherwise in an audit after the next kernel
//! that is given a copy from the same clause.

use ferry_core::Motion;
use ferry_device::{DeviceAddr, DeviceNum};
use ferry_model::{HostAddr, HostRange};
use foldhash::{HashMap, HashSet};

use super::memory::{Audit, Block, Fingerprint, Memory, Unread};
use super::names::{Subject, SubjectId, VariableId, entry};
use super::{Account, Tally};

/// Scalars, small structs and array descriptors travel with their region, and are never called waste.
pub const MIN_BYTES: usize = 256;
/// When a table of the past grows beyond this, it starts again.
const MAX_REMEMBERED: usize = 1 << 16;
/// How many uploads to one block are followed until a kernel runs.
const MAX_UNREAD: usize = 16;

#[derive(Debug, Clone, Copy)]
pub struct Transfer {
    pub motion: Motion,
    pub host: HostRange,
    pub device: DeviceAddr,
}

/// What was seen of one transfer.
#[derive(Debug, Clone, Copy, Default)]
pub struct Evidence {
    pub content: Option<Fingerprint>,
    /// Whether the destination still held what it was last known to, if it was looked at.
    pub intact: Option<bool>,
}

/// The latest copy of a host range.
#[derive(Clone, Copy)]
struct Known {
    content: Fingerprint,
    motion: Motion,
    subject: SubjectId,
    variable: VariableId,
    /// For a download of what a kernel had changed: its time.
    fetch_nanos: Option<u64>,
    device: DeviceAddr,
    /// A private copy has no block.
    block: Option<Version>,
    epoch: u64,
}

/// One block between two copies into it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Version {
    serial: u64,
    writes: u64,
}

impl Version {
    fn of(block: &Block) -> Self {
        Self { serial: block.serial, writes: block.writes }
    }
}

/// Where the bytes of the latest copy are now, seen from a new copy of the same host range.
#[derive(PartialEq, Eq)]
enum Standing {
    /// In the same place, which nothing can have written.
    Untouched,
    /// In the same place, which a kernel or a copy may have written.
    Touched,
    /// Their block has been freed.
    Gone,
    /// In another block, so the two copies have nothing to do with each other.
    Elsewhere,
}

impl Known {
    fn standing(&self, memory: &mut Memory, transfer: Transfer, private: bool) -> Standing {
        let now = memory.epoch;
        let block = memory.holding(self.device).filter(|block| Some(block.serial) == self.block.map(|it| it.serial));
        match block {
            None if private || self.block.is_some() => Standing::Gone,
            _ if self.device != transfer.device => Standing::Elsewhere,
            Some(block) if self.block == Some(Version::of(block)) && !block.used_since(self.epoch, now) => {
                Standing::Untouched
            }
            _ => Standing::Touched,
        }
    }
}

/// Storage that may be allocated again: a variable's host range, or a size that one call asks for.
#[derive(PartialEq, Eq, Hash)]
pub struct Storage {
    pub device: DeviceNum,
    pub variable: VariableId,
    pub host: HostAddr,
    pub len: usize,
}

#[derive(Default)]
pub struct Waste {
    /// By subject.
    pub accounts: Vec<Account>,
    /// Variables that have named the same host range, as an array does that is passed from function to function.
    aliases: HashSet<[VariableId; 2]>,
    known: HashMap<(DeviceNum, HostAddr, usize), Known>,
    freed: HashSet<Storage>,
}

/// Who copies what, and where.
#[derive(Clone, Copy)]
pub struct Copying {
    pub device: DeviceNum,
    pub transfer: Transfer,
    pub id: SubjectId,
    pub subject: Subject,
}

impl Copying {
    fn key(&self) -> (DeviceNum, HostAddr, usize) {
        (self.device, self.transfer.host.begin, self.transfer.host.len())
    }
}

impl Waste {
    pub fn account(&mut self, id: SubjectId) -> &mut Account {
        entry(&mut self.accounts, id)
    }

    /// For each of `count` variables, the first of those that it shares storage with, directly or through others.
    pub fn families(&self, count: usize) -> Vec<usize> {
        let mut heads: Vec<_> = (0..count).collect();
        let head_of = |heads: &[usize], mut variable: usize| {
            while heads[variable] != variable {
                variable = heads[variable];
            }
            variable
        };
        for pair in &self.aliases {
            let [one, other] = pair.map(|variable| head_of(&heads, variable as usize));
            heads[one.max(other)] = one.min(other);
        }
        (0..count).map(|variable| head_of(&heads, variable)).collect()
    }

    /// What the destination of a copy is thought to hold, if that should be checked first.
    pub fn doubt(&mut self, memory: &mut Memory, copying: Copying) -> Option<Fingerprint> {
        let known = *self.known.get(&copying.key())?;
        let account = self.account(copying.id);
        let in_doubt =
            match (copying.transfer.motion, known.standing(memory, copying.transfer, copying.subject.private)) {
                (Motion::ToDevice, Standing::Touched) | (Motion::FromDevice, Standing::Untouched) => true,
                (Motion::FromDevice, Standing::Touched) => {
                    account.duplicate_downloads.count + account.came_back.count != 0
                }
                _ => false,
            };
        // Hashing an upload early costs nothing more, and the device is read only if the hash matches.
        (in_doubt && account.may_deserve_look()).then_some(known.content)
    }

    /// Judges a copy that has been made, and remembers it.
    pub fn copied(&mut self, memory: &mut Memory, copying: Copying, evidence: Evidence, cost: Tally) {
        let Evidence { content: Some(content), intact } = evidence else { return };
        let Copying { transfer, id, subject, .. } = copying;
        let earlier = self.known.get(&copying.key()).copied();
        let earlier = earlier.filter(|known| self.is_same_data(known, subject.variable, content));
        let earlier = earlier.map(|known| (known, known.standing(memory, transfer, subject.private)));
        let earlier = earlier.filter(|(_, standing)| *standing != Standing::Elsewhere);
        if let Some(intact) = intact {
            self.account(id).looked(intact);
        }
        let fetch_nanos = match transfer.motion {
            Motion::ToDevice => {
                self.uploaded(memory, copying, content, earlier, cost);
                None
            }
            Motion::FromDevice => self.downloaded(id, content, earlier, cost),
        };
        if self.known.len() >= MAX_REMEMBERED {
            self.known.clear();
        }
        let known = Known {
            content,
            motion: transfer.motion,
            subject: id,
            variable: subject.variable,
            fetch_nanos,
            device: transfer.device,
            block: memory.holding(transfer.device).map(|block| Version::of(block)),
            epoch: memory.epoch,
        };
        self.known.insert(copying.key(), known);
    }

    /// Freed host memory comes back as another variable, often full of zeros like the last. Two variables that keep
    /// taking turns with one range are more likely one array in two functions.
    fn is_same_data(&mut self, known: &Known, variable: VariableId, content: Fingerprint) -> bool {
        if known.variable == variable {
            return true;
        }
        let has_recurred = !self.aliases.insert([known.variable.min(variable), known.variable.max(variable)]);
        has_recurred || !content.blank
    }

    /// Returns the time of the download that brought these bytes, if a kernel made them.
    fn downloaded(
        &mut self,
        id: SubjectId,
        content: Fingerprint,
        earlier: Option<(Known, Standing)>,
        cost: Tally,
    ) -> Option<u64> {
        let account = self.account(id);
        account.downloads += cost;
        match earlier.filter(|(known, standing)| known.content == content && *standing != Standing::Gone) {
            None => Some(cost.nanos),
            Some(_) if account.found_changed => None,
            Some((known, _)) if known.motion == Motion::ToDevice => {
                account.came_back += cost;
                None
            }
            Some((known, standing)) => {
                if standing == Standing::Untouched || !content.blank {
                    account.duplicate_downloads += cost;
                }
                known.fetch_nanos
            }
        }
    }

    fn uploaded(
        &mut self,
        memory: &mut Memory,
        copying: Copying,
        content: Fingerprint,
        earlier: Option<(Known, Standing)>,
        cost: Tally,
    ) {
        let Copying { transfer, id, .. } = copying;
        let account = self.account(id);
        account.uploads += cost;
        let mut in_place = false;
        if let Some((known, standing)) = earlier {
            let needed = known.content != content || standing == Standing::Touched && account.found_changed;
            in_place = !needed && standing != Standing::Gone;
            if needed {
                account.refreshes = true;
            } else if let Some(fetch_nanos) = known.fetch_nanos {
                // A download that ends a mapping goes too once the data stays; one that was asked for is the host's.
                account.sent_back += Tally { nanos: cost.nanos + if in_place { 0 } else { fetch_nanos }, ..cost };
                account.fetched_by = Some(known.subject);
            } else if in_place || known.motion == Motion::FromDevice {
                account.duplicate_uploads += cost;
            } else {
                *account.resent.entry(known.subject).or_default() += cost;
                self.account(known.subject).audited = true;
            }
        }
        // A copy that changes nothing does not make the one before it needless as well.
        if in_place {
            return;
        }
        self.written(memory, transfer.device, transfer.host.len());
        let (epoch, account) = (memory.epoch, self.account(id));
        if let Some(block) = memory.holding(transfer.device) {
            let (device, len) = (transfer.device, transfer.host.len());
            block.audit = account.audited.then_some(Audit { device, len, expected: content, subject: id });
            if block.unread.len() < MAX_UNREAD {
                block.unread.push(Unread { range: device..device + len, subject: id, cost, epoch });
            }
        }
    }

    /// Some copy has overwritten all of these bytes.
    pub fn written(&mut self, memory: &mut Memory, begin: DeviceAddr, len: usize) {
        let now = memory.epoch;
        let Some(block) = memory.holding(begin) else { return };
        block.writes += 1;
        block.audit = None;
        let mut unread = std::mem::take(&mut block.unread);
        unread.retain(|upload| !block.used_since(upload.epoch, now));
        for upload in unread.extract_if(.., |upload| begin <= upload.range.start && upload.range.end <= begin + len) {
            self.account(upload.subject).unused_uploads += upload.cost;
        }
        block.unread = unread;
    }

    /// The audit that is due for a block that a kernel has just been given.
    pub fn audit(&mut self, block: &Block) -> Option<Audit> {
        let audit = block.audit?;
        let account = self.account(audit.subject);
        (!account.overwritten && account.deserves_look()).then_some(audit)
    }

    pub fn audited(&mut self, audit: Audit, intact: bool) {
        self.account(audit.subject).overwritten |= !intact;
    }

    /// Says whether the same storage has been allocated and freed before.
    pub fn allocated(&mut self, id: SubjectId, storage: Storage) -> bool {
        let (repeated, cost) = (self.freed.contains(&storage), Tally::one(storage.len, 0));
        let account = self.account(id);
        account.allocations += cost;
        if repeated {
            account.repeated_allocations += cost;
        }
        repeated
    }

    pub fn freed(&mut self, storage: Storage) {
        if self.freed.len() >= MAX_REMEMBERED {
            self.freed.clear();
        }
        self.freed.insert(storage);
    }

    /// Nothing will use the block any more: it has been freed, or the program has ended.
    pub fn abandoned(&mut self, block: &Block, now: u64) {
        for upload in block.unread.iter().filter(|upload| !block.used_since(upload.epoch, now)) {
            self.account(upload.subject).unused_uploads += upload.cost;
        }
        if !block.is_global && block.len >= MIN_BYTES && !block.used_since(block.born, now) {
            self.account(block.subject).unused_allocations += Tally::one(block.len, block.nanos);
        }
    }
}
