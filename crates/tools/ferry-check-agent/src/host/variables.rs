//! The extents of static and local variables. The command reads them from debug information, once for each.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use ferry_check_wire::{ExtentQuery, Frame, Span};

use crate::reporter::Reporter;

#[derive(Default)]
pub struct Variables {
    /// By address. Where there is no symbol, a page stands in.
    statics: BTreeMap<usize, (Span, bool)>,
    /// By instruction and depth in the frame: how much of the variable lies before that place, and its length.
    locals: BTreeMap<(usize, usize), Option<(usize, usize)>>,
}

impl Variables {
    pub fn static_at(&mut self, reporter: &Reporter, address: usize) -> Option<Span> {
        let known =
            self.statics.range(..=address).next_back().map(|(_, &it)| it).filter(|(span, _)| span.holds(address));
        let (span, is_variable) = known.unwrap_or_else(|| {
            let variable = reporter.extent(ExtentQuery { address, frame: None });
            (variable.unwrap_or(Span::page_of(address)), variable.is_some())
        });
        self.statics.insert(span.begin, (span, is_variable));
        is_variable.then_some(span)
    }

    pub fn local_at(&mut self, reporter: &Reporter, frame: Frame, address: usize) -> Option<Span> {
        let ask =
            || reporter.extent(ExtentQuery { address, frame: Some(frame) }).map(|it| (address - it.begin, it.len()));
        let known = self.locals.entry((frame.code, frame.stack.end - address)).or_insert_with(ask);
        known.map(|(before, len)| Span::new(address - before, len))
    }

    /// Another library may come to lie there.
    pub fn forget(&mut self, span: Span) {
        self.statics.extract_if(span.range(), |_, _| true).for_each(drop);
        self.locals.extract_if((span.begin, 0)..(span.end, 0), |_, _| true).for_each(drop);
    }
}
