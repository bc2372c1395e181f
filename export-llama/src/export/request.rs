//! What every kind of model does with the user's options before its own work.

use std::path::Path;

use ptero_pipeline::{Listener, Log, Origin, Pipeline, Recipe};
use ptero_problem::{option, problem, text};

use crate::error::Error;
use crate::options::ExportOptions;

/// How a kind of model takes the options.
pub(super) struct Profile<'a> {
    /// The kind in a sentence, such as "a language model".
    pub what: &'static str,
    /// The recipe, if the user chose none.
    pub recipe: &'static str,
    /// Which it has a use for, of the options that [`ExportOptions::given`] lists.
    pub honours: &'a [&'static str],
}

/// What the user asked for.
pub(super) struct Request<'m, 'a> {
    pub model: &'m Path,
    pub options: ExportOptions,
    pub log: Log<'a>,
}

impl<'m, 'a> Request<'m, 'a> {
    pub fn new(
        model: &'m Path,
        options: ExportOptions,
        listener: Listener<'a>,
    ) -> Result<Self, Error> {
        options.check()?;
        Ok(Self {
            log: Log::new(listener, options.dump_ir.clone()),
            model,
            options,
        })
    }

    /// Settles the recipe, and refuses or reports each option that the kind has no use for.
    pub fn fit(&mut self, profile: &Profile) -> Result<(), Error> {
        let what = profile.what;
        if self.options.recipe.is_default() {
            self.options.recipe = Recipe::named(profile.recipe)?;
        }
        let given = self.options.given();
        for unused in given.filter(|it| !profile.honours.contains(&it.name)) {
            let name = option(unused.name);
            if unused.is_input {
                let problem = problem!(name, " cannot be used with {what}"; "leave it out");
                return Err(Error::Option(problem));
            }
            self.log.warn(text![name, " has no effect on {what}"]);
        }
        Ok(())
    }

    /// Starts the export of the model that is called `name`.
    pub fn open(self, name: &str) -> Result<(Pipeline<'a>, ExportOptions), Error> {
        let pipeline = Pipeline::open(self.origin(name), self.options.general(), self.log)?;
        Ok((pipeline, self.options))
    }

    fn origin(&self, name: &str) -> Origin {
        let source = &self.options.source;
        let mut origin = Origin::new(name);
        // What is no path is an id on the hub.
        for place in [self.model].into_iter().chain(source.adapter.as_deref()) {
            let place = place.canonicalize().unwrap_or_else(|_| place.into());
            origin.identity.extend(place.as_os_str().as_encoded_bytes());
            origin.identity.push(0);
        }
        let given = source.config.iter().chain(&source.tokenizer);
        origin.inputs = given.chain(&self.options.calibration).cloned().collect();
        origin.inputs.push(self.model.into());
        origin
    }
}
