//! One directive with its clauses, and which clauses each directive takes.

use ferry_abi::MapType;

use crate::error::{Marked, Position, Result, listing, refuse};
use crate::{Expr, Map, Motion, Type};

/// What a construct does. A `target data` region is an `EnterData` and an `ExitData`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Directive {
    /// Runs a kernel in one team.
    Target,
    /// Runs a kernel in many teams.
    TargetTeams,
    /// Runs a kernel in many teams whose threads all start at once.
    TargetTeamsParallel,
    /// Maps data.
    EnterData,
    /// Unmaps data.
    ExitData,
    /// Copies data that is mapped.
    Update,
}

impl Directive {
    pub(crate) const ALL: [Self; 6] =
        [Self::Target, Self::TargetTeams, Self::TargetTeamsParallel, Self::EnterData, Self::ExitData, Self::Update];

    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::Target => "target",
            Self::TargetTeams => "target teams",
            Self::TargetTeamsParallel => "target teams parallel",
            Self::EnterData => "target enter data",
            Self::ExitData => "target exit data",
            Self::Update => "target update",
        }
    }

    pub(crate) fn launches(self) -> bool {
        matches!(self, Self::Target | Self::TargetTeams | Self::TargetTeamsParallel)
    }

    fn motions(self) -> &'static [Motion] {
        match self {
            Self::EnterData => &[Motion::To, Motion::Alloc],
            Self::ExitData => &[Motion::From, Motion::Release, Motion::Delete],
            Self::Update => &[Motion::To, Motion::From],
            _ => &[Motion::To, Motion::From, Motion::ToFrom, Motion::Alloc],
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Variable {
    pub name: String,
    pub ty: Type,
}

/// A directive and its clauses. It becomes the C function `void NAME(void *parameter, ...)`.
///
/// Mistakes are reported by [`Program::lower`](crate::Program::lower).
#[derive(Debug, Clone)]
#[must_use]
pub struct Construct {
    pub(crate) directive: Directive,
    pub(crate) name: Marked<String>,
    pub(crate) position: Option<Position>,
    pub(crate) parameters: Vec<Marked<Variable>>,
    pub(crate) arguments: Option<Marked<Vec<Marked<String>>>>,
    pub(crate) maps: Vec<Marked<Map>>,
    pub(crate) firstprivate: Vec<Marked<String>>,
    pub(crate) is_device_ptr: Vec<Marked<String>>,
    pub(crate) use_device_ptr: Vec<Marked<String>>,
    pub(crate) condition: Option<Marked<Expr>>,
    pub(crate) device: Option<Marked<Expr>>,
    pub(crate) num_teams: Option<Marked<Expr>>,
    pub(crate) thread_limit: Option<Marked<Expr>>,
    pub(crate) num_threads: Option<Marked<Expr>>,
    pub(crate) trip_count: Option<Marked<Expr>>,
    pub(crate) kernel: Option<Marked<String>>,
    pub(crate) fallback: Option<Marked<String>>,
    pub(crate) wait: Option<Marked<String>>,
}

/// Defines methods that set a clause, or add a variable to one.
macro_rules! clauses {
    ($($(#[$doc:meta])* $clause:ident.$how:ident($argument:ident: $type:ty);)*) => {$(
        $(#[$doc])*
        pub fn $clause(mut self, $argument: impl Into<$type>) -> Self {
            self.$clause.$how(Marked::nowhere($argument.into()));
            self
        }
    )*};
}

impl Construct {
    /// `name` is the symbol of the function.
    pub fn new(directive: Directive, name: impl Into<String>) -> Self {
        Self {
            directive,
            name: Marked::nowhere(name.into()),
            position: None,
            parameters: Vec::new(),
            arguments: None,
            maps: Vec::new(),
            firstprivate: Vec::new(),
            is_device_ptr: Vec::new(),
            use_device_ptr: Vec::new(),
            condition: None,
            device: None,
            num_teams: None,
            thread_limit: None,
            num_threads: None,
            trip_count: None,
            kernel: None,
            fallback: None,
            wait: None,
        }
    }

    /// Where the directive stands in the source, for the runtime's messages.
    pub fn source(self, file: impl Into<String>, line: u32, column: u32) -> Self {
        Self { position: Some(Position { file: file.into(), line, column }), ..self }
    }

    /// Adds a parameter, which receives the address of a variable of the type `ty`.
    pub fn parameter(mut self, name: impl Into<String>, ty: impl Into<Type>) -> Self {
        self.parameters.push(Marked::nowhere(Variable { name: name.into(), ty: ty.into() }));
        self
    }

    /// The parameters that the kernel takes, one 64-bit word each. Without this it takes them all, in their order.
    ///
    /// One that no clause names follows the implicit rules: a scalar is passed by value, a pointer is translated if
    /// its target is mapped, and anything else is mapped `tofrom`.
    pub fn arguments(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names = names.into_iter().map(|name| Marked::nowhere(name.into())).collect();
        Self { arguments: Some(Marked::nowhere(names)), ..self }
    }

    /// Adds an item to map, unmap or update.
    pub fn map(mut self, map: Map) -> Self {
        self.maps.push(Marked::nowhere(map));
        self
    }

    clauses! {
        /// Gives the kernel a copy of a parameter. Scalars and pointers are passed by value, as they are.
        firstprivate.push(parameter: String);
        /// Passes a pointer that holds a device address already.
        is_device_ptr.push(parameter: String);
        /// Makes an `EnterData` overwrite a pointer with its device address. Callers pass a copy of their pointer.
        use_device_ptr.push(parameter: String);
        /// The `if` clause: when the value is 0, a kernel's fallback runs and a data construct does nothing.
        condition.replace(value: Expr);
        /// The device's number. Without it the default device is used.
        device.replace(number: Expr);
        /// The most teams to start.
        num_teams.replace(count: Expr);
        /// The most threads in a team.
        thread_limit.replace(count: Expr);
        /// The threads that each team of a `TargetTeamsParallel` starts with.
        num_threads.replace(count: Expr);
        /// The iterations of the kernel's loop, from which a GPU chooses its grid. The classic ABI drops it.
        trip_count.replace(count: Expr);
        /// The kernel's symbol in the device images. The classic ABI adds an underscore to it.
        kernel.replace(symbol: String);
        /// The host function that runs when the kernel does not. It takes the kernel's arguments, with host
        /// addresses. Without one, the program stops with a message.
        fallback.replace(symbol: String);
        /// Splits an `EnterData`: its function only starts the copies, and the function `symbol` waits for them. The
        /// first takes the address of two 64-bit words after its parameters, and the second takes only that.
        wait.replace(symbol: String);
    }

    /// Refuses the clauses that the directive does not take.
    pub(crate) fn check(&self) -> Result<()> {
        let directive = self.directive;
        let (launches, enters) = (directive.launches(), directive == Directive::EnterData);
        let has_teams = launches && directive != Directive::Target;
        let is_parallel = directive == Directive::TargetTeamsParallel;
        only_if(launches, directive, "kernel", self.kernel.as_ref())?;
        only_if(launches, directive, "fallback", self.fallback.as_ref())?;
        only_if(launches, directive, "arguments", self.arguments.as_ref())?;
        only_if(launches, directive, "firstprivate", self.firstprivate.first())?;
        only_if(launches, directive, "is_device_ptr", self.is_device_ptr.first())?;
        only_if(has_teams, directive, "num_teams", self.num_teams.as_ref())?;
        only_if(has_teams, directive, "thread_limit", self.thread_limit.as_ref())?;
        only_if(has_teams, directive, "trip_count", self.trip_count.as_ref())?;
        only_if(is_parallel, directive, "num_threads", self.num_threads.as_ref())?;
        only_if(enters, directive, "use_device_ptr", self.use_device_ptr.first())?;
        only_if(enters, directive, "wait", self.wait.as_ref())?;
        if let (Some(_), Some(pointer)) = (&self.wait, self.use_device_ptr.first()) {
            return pointer.then(|_| refuse!("`use_device_ptr` cannot be combined with `wait`"));
        }
        if !launches && self.maps.is_empty() && self.use_device_ptr.is_empty() {
            refuse!("`{}` needs at least one item to work on", directive.words());
        }
        self.maps.iter().try_for_each(|map| map.then(|map| check_map(directive, map)))
    }
}

fn only_if<T>(allowed: bool, directive: Directive, name: &str, clause: Option<&Marked<T>>) -> Result<()> {
    match clause {
        Some(clause) if !allowed => clause.then(|_| refuse!("`{}` takes no `{name}`", directive.words())),
        _ => Ok(()),
    }
}

fn check_map(directive: Directive, map: &Map) -> Result<()> {
    if !directive.motions().contains(&map.motion) {
        let allowed = listing(directive.motions().iter().map(|motion| motion.word()));
        refuse!("`{}` takes the map types {allowed}, not `{}`", directive.words(), map.motion.word());
    }
    if directive == Directive::Update && map.modifiers.intersects(MapType::ALWAYS | MapType::CLOSE) {
        refuse!("the only modifier of an update is `present`");
    }
    Ok(())
}
