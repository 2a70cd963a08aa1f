//! Bytes of the host that must not be read, although no mapping's device copy says so any more.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_check_wire::{Place, Site, Span};

use super::bits::Bits;
use super::mappings::Mapping;

pub enum Cause {
    /// The mapping has ended without copying a kernel's changes back.
    NotCopiedBack,
    /// An upload has overwritten a kernel's changes. If a kernel runs next, that was meant.
    Overwritten,
    /// A download has brought bytes that were never written.
    Unwritten,
    /// The download is that of a target task, which its thread has not waited for.
    Pending { thread: usize },
}

pub struct Loss {
    pub cause: Cause,
    /// As it was at the time.
    pub mapping: Mapping,
    /// The item that has ended the mapping or made the copy.
    pub by: Option<Site>,
}

/// The part of a loss that lies on one page.
#[derive(Clone)]
pub struct Lost {
    pub bytes: Bits,
    pub loss: Arc<Loss>,
    /// Of the first of the bytes.
    pub writer: Option<Place>,
}

/// By page. No byte is in two losses.
#[derive(Default)]
pub struct Losses(BTreeMap<usize, Vec<Lost>>);

impl Losses {
    pub fn on(&self, page: Span) -> &[Lost] {
        self.0.get(&page.begin).map_or(&[], Vec::as_slice)
    }

    /// Those that `span` touches.
    pub fn pages(&self, span: Span) -> impl Iterator<Item = Span> {
        self.0.range(span.whole_pages().range()).map(|(&page, _)| Span::page_of(page))
    }

    pub fn add(&mut self, page: Span, lost: Lost) {
        self.clear(page, &lost.bytes);
        self.0.entry(page.begin).or_default().push(lost);
    }

    pub fn retain(&mut self, page: Span, keep: impl FnMut(&mut Lost) -> bool) {
        if let Some(losses) = self.0.get_mut(&page.begin) {
            losses.retain_mut(keep);
            if losses.is_empty() {
                self.0.remove(&page.begin);
            }
        }
    }

    /// The bytes have new values, or are no longer the program's.
    pub fn clear(&mut self, page: Span, bytes: &Bits) {
        self.retain(page, |lost| {
            lost.bytes.remove(bytes);
            !lost.bytes.is_empty()
        });
    }

    pub fn clear_all(&mut self, span: Span) {
        Vec::from_iter(self.pages(span)).into_iter().for_each(|page| self.clear(page, &Bits::all(page.clipped(span))));
    }

    pub fn forget(&mut self, span: Span, is_over: impl Fn(&Loss) -> bool) {
        Vec::from_iter(self.pages(span)).into_iter().for_each(|page| self.retain(page, |lost| !is_over(&lost.loss)));
    }
}
