//! Adds up the summaries of a job's ranks, and measures how unequal they are.

use std::cmp::Reverse;

use super::summary::{Rank, Summary, Times};
use super::tables::Table;
use super::units::{size, time};

/// Adds each of `more` to its like in `all`, or else to the end.
fn fold<T: Clone, K: PartialEq>(all: &mut Vec<T>, more: &[T], key: impl Fn(&T) -> K, add: impl Fn(&mut T, &T)) {
    for new in more {
        let wanted = key(new);
        match all.iter_mut().find(|known| key(known) == wanted) {
            Some(known) => add(known, new),
            None => all.push(new.clone()),
        }
    }
}

impl Summary {
    /// Times and bytes are sums, but for the length of the run and peak memory, which are the greatest.
    pub fn across(mut summaries: Vec<Self>) -> Option<Self> {
        summaries.sort_by_key(|summary| summary.rank);
        for summary in summaries.iter_mut().filter(|summary| summary.ranks.is_empty()) {
            let Self { rank, process, nanos, .. } = *summary;
            summary.ranks =
                vec![Rank { rank, process, signal: summary.signal.clone(), nanos, copies: summary.copies() }];
            summary.kernels.iter_mut().for_each(|kernel| kernel.most_on_a_rank = Some(kernel.nanos));
        }
        let mut job = summaries.into_iter().reduce(Self::plus)?;
        job.rank = None;
        job.kernels.sort_by_key(|kernel| Reverse(kernel.nanos));
        job.variables.sort_by_key(|variable| Reverse(variable.nanos()));
        job.regions.sort_by_key(|region| Reverse(region.saves.nanos));
        job.waste.iter_mut().for_each(|waste| waste.sort_by_key(|advice| Reverse(advice.nanos)));
        job.estimate_for(job.estimate.link);
        Some(job)
    }

    fn plus(mut self, other: Self) -> Self {
        let (sum, more) = (&mut self.nanos, other.nanos);
        *sum = Times {
            wall: sum.wall.max(more.wall),
            kernels: sum.kernels + more.kernels,
            transfers: sum.transfers + more.transfers,
            runtime: sum.runtime + more.runtime,
            loading: sum.loading + more.loading,
            profiler: sum.profiler + more.profiler,
        };
        self.signal = self.signal.or(other.signal);
        self.ranks.extend(other.ranks);
        fold(
            &mut self.devices,
            &other.devices,
            |it| it.number,
            |sum, it| sum.peak_bytes = sum.peak_bytes.max(it.peak_bytes),
        );
        fold(
            &mut self.kernels,
            &other.kernels,
            |it| it.symbol.clone(),
            |sum, it| {
                (sum.launches, sum.nanos) = (sum.launches + it.launches, sum.nanos + it.nanos);
                sum.most_on_a_rank = sum.most_on_a_rank.max(it.most_on_a_rank);
            },
        );
        fold(
            &mut self.variables,
            &other.variables,
            |it| (it.name.clone(), it.declared.clone()),
            |sum, it| {
                sum.to_device += it.to_device;
                sum.from_device += it.from_device;
                sum.on_device += it.on_device;
            },
        );
        fold(&mut self.regions, &other.regions, |it| it.place.clone(), |sum, it| sum.absorb(it));
        if let Some(waste) = &other.waste {
            let all = self.waste.get_or_insert_default();
            fold(
                all,
                waste,
                |it| (it.variable.clone(), it.place.clone()),
                |sum, it| {
                    sum.nanos += it.nanos;
                    fold(
                        &mut sum.findings,
                        &it.findings,
                        |it| (it.kind, it.what().to_owned()),
                        |sum, it| sum.absorb(it),
                    );
                },
            );
        }
        self
    }

    /// For kernels and for transfers: how far the busiest rank lies above the mean.
    pub(super) fn imbalance(&self) -> Option<String> {
        let of = |label: &str, part: fn(&Rank) -> u64| {
            let busiest = self.ranks.iter().max_by_key(|it| part(it)).filter(|it| part(it) != 0)?;
            let excess = self.excess(part(busiest), self.ranks.iter().map(part).sum());
            Some(format!("{label} {excess} on {}", busiest.name()))
        };
        let parts = [of("kernel time", |it| it.nanos.kernels), of("bytes moved", |it| it.copies.bytes)];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        (!parts.is_empty()).then(|| format!("{}, against the mean", parts.join(", ")))
    }

    pub(super) fn excess(&self, most: u64, sum: u64) -> String {
        format!("{:+.0}%", 100.0 * ((most as f64 * self.ranks.len() as f64 / sum.max(1) as f64).max(1.0) - 1.0))
    }

    /// The busiest first.
    pub(super) fn rank_table(&self) -> Table {
        let mut ranks = Vec::from_iter(&self.ranks);
        ranks.sort_by_key(|it| Reverse(it.nanos.kernels + it.nanos.transfers));
        let row = |it: &Rank| {
            let words = [it.name(), it.signal.clone().unwrap_or_else(|| "exit".into())];
            let times = [it.nanos.wall, it.nanos.kernels, it.nanos.transfers].map(time);
            words.into_iter().chain(times).chain([size(it.copies.bytes), it.copies.count.to_string()]).collect()
        };
        let header = vec!["rank", "ended by", "run", "kernels", "transfers", "moved", "copies"];
        Table { title: "Ranks", header, rows: ranks.into_iter().map(row).collect() }
    }
}

impl Rank {
    fn name(&self) -> String {
        self.rank.map_or_else(|| format!("process {}", self.process), |rank| format!("rank {rank}"))
    }
}
