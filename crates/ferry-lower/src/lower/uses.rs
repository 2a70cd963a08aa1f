//! Sorts a construct's arguments and clauses by the variable that they name.

use std::collections::HashMap;

use super::place::Frame;
use crate::error::{Marked, Result, refuse};
use crate::{Construct, Map};

/// The clauses that name whole variables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clause {
    Firstprivate,
    IsDevicePtr,
    UseDevicePtr,
}

/// What a construct says about one variable.
#[derive(Default)]
pub struct Use<'a> {
    pub is_argument: bool,
    pub maps: Vec<&'a Marked<Map>>,
    pub clause: Option<(Clause, &'a Marked<String>)>,
}

/// The kernel's arguments in their order, then the other variables as the clauses name them.
pub fn uses<'a>(frame: &Frame<'a>, construct: &'a Construct) -> Result<Vec<(Marked<&'a str>, Use<'a>)>> {
    let arguments: Vec<Marked<&str>> = match &construct.arguments {
        Some(names) => names.value.iter().map(|name| name.mark.on(&*name.value)).collect(),
        None if construct.directive.launches() => {
            construct.parameters.iter().map(|it| it.mark.on(&*it.value.name)).collect()
        }
        None => Vec::new(),
    };
    let (mut uses, mut positions) = (Vec::new(), HashMap::new());
    for name in arguments {
        name.then(|&name| match positions.insert(name, uses.len()) {
            Some(_) => refuse!("`{name}` is among the arguments twice"),
            None if !frame.parameters.contains_key(name) => refuse!("the argument `{name}` is not a parameter"),
            None => Ok(()),
        })?;
        uses.push((name, Use { is_argument: true, ..Use::default() }));
    }
    let mut position = |uses: &mut Vec<_>, name: Marked<&'a str>| {
        *positions.entry(name.value).or_insert_with(|| {
            uses.push((name, Use::default()));
            uses.len() - 1
        })
    };
    for map in &construct.maps {
        let position = position(&mut uses, map.mark.on(&map.value.item.variable));
        uses[position].1.maps.push(map);
    }
    for (clause, names) in [
        (Clause::Firstprivate, &construct.firstprivate),
        (Clause::IsDevicePtr, &construct.is_device_ptr),
        (Clause::UseDevicePtr, &construct.use_device_ptr),
    ] {
        for name in names {
            let position = position(&mut uses, name.mark.on(&name.value));
            let used = &mut uses[position].1;
            if used.clause.replace((clause, name)).is_some() || clause != Clause::UseDevicePtr && !used.maps.is_empty()
            {
                return name.then(|name| refuse!("`{name}` is in another clause already"));
            }
        }
    }
    Ok(uses)
}
