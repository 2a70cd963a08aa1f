//! Keeps the [history](super::history) of each array as constructs map and copy it.

use std::collections::BTreeMap;

use ferry_core::{ConstructKind, Motion};
use ferry_device::DeviceNum;
use ferry_model::HostRange;

use super::history::{Array, PathId, Use};
use super::memory::Fingerprint;
use super::names::SubjectId;
use super::program::Holder;
use super::scope::Activity;
use super::waste::Copying;
use super::{Recorder, Tally};

/// Beyond these, arrays and their directives are not followed, and get no data region.
const MAX_ARRAYS: usize = 4096;
const MAX_USES: usize = 512;

impl Recorder {
    /// Reads the stack of the running construct, once.
    pub(super) fn read_stack(&mut self) -> Option<()> {
        let lists = &mut self.scopes.current()?.lists;
        if lists.callers.is_empty() {
            (self.unwinder.callers)(&mut lists.callers);
        }
        Some(())
    }

    /// Reads the variables on the stack of the running construct, once.
    pub(super) fn read_variables(&mut self) -> Option<()> {
        self.read_stack()?;
        let lists = &mut self.scopes.current()?.lists;
        if lists.view.is_none() {
            lists.view = Some(self.program.view(&lists.callers)?);
        }
        Some(())
    }

    fn path(&mut self) -> Option<PathId> {
        if let Some(path) = self.scopes.current()?.path {
            return Some(path);
        }
        self.read_stack()?;
        let addresses = Vec::from_iter(self.scopes.current()?.lists.callers.iter().map(|it| it.return_address));
        let path = match self.history.numbers.get(&addresses) {
            Some(&path) => path,
            None => {
                self.read_variables()?;
                let view = self.scopes.current()?.lists.view.as_ref()?;
                self.history.paths.push(view.calls.iter().map(|call| call.position.clone()).collect());
                *self.history.numbers.entry(addresses).or_insert(self.history.paths.len() as u32 - 1)
            }
        };
        self.scopes.current()?.path = Some(path);
        Some(path)
    }

    /// The array, and the place among its uses of the running construct.
    fn use_of(
        &mut self,
        device: DeviceNum,
        host: HostRange,
        subject: Option<SubjectId>,
    ) -> Option<(&mut Array, usize)> {
        let Activity::Construct { kind, nowait } = self.scopes.current()?.activity else { return None };
        let key = (device, host.begin, host.len());
        if self.history.arrays.len() >= MAX_ARRAYS && !self.history.arrays.contains_key(&key) {
            return None;
        }
        let (path, site) = (self.path(), self.site()?);
        let array = self.history.arrays.entry(key).or_default();
        if let Some(index) = array.uses.iter().position(|it| Some(it.path) == path && it.site == site) {
            return Some((self.history.arrays.get_mut(&key)?, index));
        }
        let has_room = array.uses.len() < MAX_USES;
        let holders = has_room.then(|| self.holders(host, subject)).flatten();
        let array = self.history.arrays.get_mut(&key)?;
        array.is_partial |= path.is_none() || holders.is_none();
        let [uploads, downloads, to, from] = [Tally::default(); 4];
        array.uses.push(Use {
            path: path?,
            holders: holders?,
            site,
            subject,
            kind,
            nowait,
            changes_role: false,
            mappings: 0,
            uploads,
            downloads,
            fetches_changes: false,
            idle: [to, from],
            follows: BTreeMap::new(),
        });
        let index = array.uses.len() - 1;
        Some((array, index))
    }

    fn holders(&mut self, host: HostRange, subject: Option<SubjectId>) -> Option<Vec<Option<Holder>>> {
        self.read_variables()?;
        let listed = subject.and_then(|id| self.names.subjects[id].expression).map(|it| &*self.names.expressions[it]);
        Some(self.scopes.current()?.lists.view.as_ref()?.holders(host, listed))
    }

    pub(super) fn follow_mapping(&mut self, device: DeviceNum, host: HostRange, subject: SubjectId) {
        if let Some((array, index)) = self.use_of(device, host, Some(subject)) {
            let this = &mut array.uses[index];
            this.mappings += 1;
            this.changes_role |= this.subject != Some(subject);
        }
    }

    /// The followed array that `part` lies in.
    fn array_around(&self, device: DeviceNum, part: HostRange) -> Option<HostRange> {
        let (&(owner, begin, len), _) = self.history.arrays.range(..=(device, part.begin, usize::MAX)).next_back()?;
        Some(HostRange::new(begin, len)).filter(|array| owner == device && array.covers(part))
    }

    pub(super) fn follow_copy(&mut self, copying: Copying, content: Fingerprint, cost: Tally) -> Option<()> {
        let Copying { device, transfer, id, .. } = copying;
        let host = self.array_around(device, transfer.host)?;
        // Data that has been mapped once and stays is no matter for a loop, and is not worth reading the stack for.
        let array = self.history.arrays.get_mut(&(device, host.begin, host.len()))?;
        let is_update = !matches!(copying.subject.construct, Some(kind) if kind != ConstructKind::Update);
        if is_update && array.uses.iter().map(|it| it.mappings).sum::<u64>() < 2 {
            array.latest = array.latest.map(|(_, index)| (content, index));
            return None;
        }
        let (array, index) = self.use_of(device, host, Some(id))?;
        let (this, is_whole) = (&mut array.uses[index], host == transfer.host);
        let has_changed = !is_whole || array.latest.is_none_or(|(before, _)| before != content);
        match transfer.motion {
            Motion::ToDevice => {
                this.uploads += cost;
                if let Some((_, before)) = array.latest {
                    *this.follows.entry(before).or_default() += u64::from(has_changed && !array.announced);
                }
            }
            Motion::FromDevice => {
                this.downloads += cost;
                this.fetches_changes |= has_changed;
            }
        }
        (array.latest, array.announced) = (Some((content, index)), false);
        Some(())
    }

    /// An `update` has found nothing to copy.
    pub(super) fn follow_idle_update(&mut self, device: DeviceNum, part: HostRange, motion: Motion) -> Option<()> {
        let (array, index) = self.use_of(device, self.array_around(device, part)?, None)?;
        array.uses[index].idle[usize::from(motion == Motion::FromDevice)] += Tally::one(part.len(), 0);
        array.announced |= motion == Motion::ToDevice;
        Some(())
    }
}
