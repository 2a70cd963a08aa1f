//! The extents of static and local variables. The command reads them from debug information, once for each.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use ferry_check_wire::{Frame, Message, Span};

use crate::reporter;

/// How much of a variable lies before some place in it, its length and its name.
type Local = (usize, usize, String);

#[derive(Default)]
pub struct Variables {
    /// By address. Where there is no symbol, a page stands in.
    statics: BTreeMap<usize, (Span, bool)>,
    /// By instruction and depth in the frame.
    locals: BTreeMap<(usize, usize), Option<Local>>,
}

impl Variables {
    pub fn static_at(&mut self, address: usize) -> Option<Span> {
        let known =
            self.statics.range(..=address).next_back().map(|(_, &it)| it).filter(|(span, _)| span.holds(address));
        let (span, is_variable) = known.unwrap_or_else(|| {
            let variable =
                reporter::ask::<(Span, String)>(&Message::Extent { address, frame: None }).map(|(span, _)| span);
            (variable.unwrap_or(Span::page_of(address)), variable.is_some())
        });
        self.statics.insert(span.begin, (span, is_variable));
        is_variable.then_some(span)
    }

    pub fn local_at(&mut self, frame: Frame, address: usize) -> Option<Span> {
        self.named_local_at(frame, address).map(|(span, _)| span)
    }

    pub fn named_local_at(&mut self, frame: Frame, address: usize) -> Option<(Span, &str)> {
        let ask = || reporter::ask::<(Span, String)>(&Message::Extent { address, frame: Some(frame) });
        let relative = || ask().map(|(span, name)| (address - span.begin, span.len(), name));
        let known = self.locals.entry((frame.code, frame.stack.end - address)).or_insert_with(relative);
        known.as_ref().map(|(before, len, name)| (Span::new(address - before, *len), name.as_str()))
    }

    /// Another library may come to lie there.
    pub fn forget(&mut self, span: Span) {
        self.statics.extract_if(span.range(), |_, _| true).for_each(drop);
        self.locals.extract_if((span.begin, 0)..(span.end, 0), |_, _| true).for_each(drop);
    }
}
