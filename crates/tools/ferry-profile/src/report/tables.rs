//! The summary as cells of plain text, which the terminal and the page lay out in their own ways.

use super::region::Region;
use super::summary::Summary;
use super::units::{percent, size, time};
use crate::record::Tally;

/// How many columns of a table, from the first, hold words. The rest hold numbers.
pub const WORD_COLUMNS: usize = 2;

pub struct Table {
    pub title: &'static str,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Summary {
    /// Where the time went.
    pub(super) fn shares(&self) -> [(&'static str, String); 5] {
        let times = &self.nanos;
        [
            ("kernels", times.kernels),
            ("transfers", times.transfers),
            ("runtime", times.runtime),
            ("start-up", times.loading),
            ("profiler", times.profiler),
        ]
        .map(|(label, nanos)| (label, format!("{} ({})", time(nanos), percent(nanos, self.whole_nanos()))))
    }

    pub(super) fn peak_text(&self) -> String {
        let peaks =
            self.devices.iter().map(|it| format!("{} on device {} ({})", size(it.peak_bytes), it.number, it.name));
        peaks.collect::<Vec<_>>().join(", ")
    }

    pub(super) fn estimate_text(&self) -> Option<String> {
        (self.copies().count != 0).then(|| format!("{} over {}", time(self.estimate.nanos), self.link()))
    }

    pub(super) fn saving_text(&self, region: &Region) -> String {
        let (saves, link) = (region.saves, self.link());
        let copies = format!("{} copies ({})", saves.count, size(saves.bytes));
        format!("saves {copies}, an estimated {} over {}", time(link.nanos(saves)), link.name())
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = Table> {
        [self.rank_table(), self.kernel_table(), self.transfer_table()]
            .into_iter()
            .filter(|table| !table.rows.is_empty())
    }

    fn kernel_table(&self) -> Table {
        let rows = self.kernels.iter().map(|kernel| {
            let (each, share) =
                (time(kernel.nanos / kernel.launches.max(1)), percent(kernel.nanos, self.whole_nanos()));
            let mut row = vec![
                kernel.name.clone(),
                kernel.place.to_string(),
                kernel.launches.to_string(),
                time(kernel.nanos),
                each,
                share,
            ];
            row.extend(self.is_job().then(|| self.excess(kernel.most_on_a_rank.unwrap_or(0), kernel.nanos)));
            row
        });
        let mut header = vec!["kernel in", "at", "launches", "time", "each", "of run"];
        header.extend(self.is_job().then_some("imbalance"));
        Table { title: "Kernels", header, rows: rows.collect() }
    }

    fn transfer_table(&self) -> Table {
        let mut header = vec!["variable", "declared at", "to device", "copies", "time", "to host", "copies", "time"];
        if self.variables.iter().any(|variable| variable.on_device != Tally::default()) {
            header.extend(["on device", "copies", "time"]);
        }
        let cells = |tally: Tally| match tally {
            Tally { count: 0, nanos: 0, .. } => ["-"; 3].map(String::from),
            _ => [size(tally.bytes), tally.count.to_string(), time(tally.nanos)],
        };
        let rows = self.variables.iter().map(|variable| {
            let words = [variable.name.clone(), variable.declared.as_ref().map_or("-".into(), ToString::to_string)];
            let numbers = [variable.to_device, variable.from_device, variable.on_device].into_iter().flat_map(cells);
            words
                .into_iter()
                .chain(numbers)
                .take(header.len())
                .chain([time(self.link().nanos(variable.copies()))])
                .collect()
        });
        let rows = rows.collect();
        header.push("estimate");
        Table { title: "Transfers", rows, header }
    }
}
