//! What Kotlin can ask for.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use ptero_runner_llama::{
    Cancel, Chat, Error, Generation, LoadOptions, Model, Prompt, Token, messages_from_json,
    selftest,
};
use ptero_runtime::Program;
use ptero_runtime::schema::Checksums;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::device;
use crate::failure::{Failure, Kind};
use crate::handles::{self, Handle, with};

#[derive(Deserialize)]
#[serde(tag = "request", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    ParseJson {
        text: String,
    },
    PrintJson {
        value: Value,
    },
    Chip {
        name: Option<String>,
    },
    Fit {
        device: String,
        soc: String,
        sdk_version: Option<String>,
    },
    LibraryPath,
    UseDspFolder {
        folder: PathBuf,
    },
    Load {
        path: PathBuf,
        options: Loading,
    },
    Selftest {
        path: PathBuf,
        options: Loading,
    },
    CountText {
        model: Handle,
        text: String,
    },
    Complete {
        call: Call,
        text: String,
    },
    NewChat {
        messages: Value,
    },
    RestoreChat {
        model: Handle,
        path: PathBuf,
    },
    Messages {
        chat: Handle,
    },
    ResetChat {
        chat: Handle,
    },
    Push {
        chat: Handle,
        messages: Value,
    },
    Reply {
        call: Call,
        chat: Handle,
        text: Option<String>,
    },
    CountChat {
        call: Call,
        chat: Handle,
    },
    SaveChat {
        call: Call,
        chat: Handle,
        path: PathBuf,
    },
    NewCancel,
    Cancel {
        cancel: Handle,
    },
    Free {
        handle: Handle,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Loading {
    tokenizer: Option<PathBuf>,
    threads: Option<NonZeroUsize>,
    qnn_sdk: Option<PathBuf>,
    performance: Option<String>,
    verify: Option<bool>,
}

/// A use of a model, with the settings for it.
#[derive(Deserialize)]
pub struct Call {
    model: Handle,
    settings: Map<String, Value>,
    cancel: Handle,
}

impl Call {
    fn run<R>(
        &self,
        work: impl FnOnce(&mut Model, &Generation) -> Result<R, Failure>,
    ) -> Result<R, Failure> {
        let cancel = with(self.cancel, |cancel: &mut Cancel| Ok(cancel.clone()))?;
        with(self.model, |model: &mut Model| {
            let mut generation = model.default_generation();
            generation.update(&self.settings)?;
            generation.cancel = cancel;
            work(model, &generation)
        })
    }

    fn run_on_chat<R>(
        &self,
        chat: Handle,
        work: impl FnOnce(&mut Chat, &mut Model, &Generation) -> Result<R, Error>,
    ) -> Result<R, Failure> {
        self.run(|model, generation| with(chat, |chat| Ok(work(chat, model, generation)?)))
    }
}

impl Request {
    pub fn serve(
        self,
        on_token: &mut dyn FnMut(Token) -> ControlFlow<()>,
    ) -> Result<Value, Failure> {
        Ok(match self {
            Self::ParseJson { text } => serde_json::from_str(&text).map_err(|error| {
                Failure::new(Kind::Schema, format!("this is not JSON: {error}"))
            })?,
            Self::PrintJson { value } => value.to_string().into(),
            Self::Chip { name } => device::chip(name.as_deref())?,
            Self::Fit {
                device,
                soc,
                sdk_version,
            } => device::fit(&device, &soc, sdk_version.as_deref())?,
            Self::LibraryPath => json!(device::library_path()),
            Self::UseDspFolder { folder } => json!(device::use_dsp_folder(&folder)),
            Self::Load { path, options } => load(&path, options)?,
            Self::Selftest { path, options } => {
                let outcome = selftest(&path, &options.checked(&path)?);
                json!(outcome.map_err(Failure::of_loading)?)
            }
            Self::CountText { model, text } => with(model, |model: &mut Model| {
                Ok(model
                    .count_tokens(Prompt::Raw(&text), &Generation::default())?
                    .into())
            })?,
            Self::Complete { call, text } => call.run(|model, generation| {
                Ok(model
                    .generate(Prompt::Raw(&text), generation, on_token)?
                    .to_json())
            })?,
            Self::NewChat { messages } => {
                handles::insert(Chat::from_messages(messages_from_json(&messages)?)).into()
            }
            Self::RestoreChat { model, path } => {
                handles::insert(with(model, |model| Ok(Chat::restore(model, path)?))?).into()
            }
            Self::Messages { chat } => with(chat, |chat: &mut Chat| Ok(json!(chat.messages())))?,
            Self::ResetChat { chat } => with(chat, |chat: &mut Chat| {
                chat.reset();
                Ok(Value::Null)
            })?,
            Self::Push { chat, messages } => with(chat, |chat: &mut Chat| {
                for message in messages_from_json(&messages)? {
                    chat.push(message);
                }
                Ok(Value::Null)
            })?,
            Self::Reply { call, chat, text } => {
                let answer = call.run_on_chat(chat, |chat, model, generation| match text {
                    Some(text) => chat.send(model, &text, generation, on_token),
                    None => chat.reply(model, generation, on_token),
                });
                answer?.to_json()
            }
            Self::CountChat { call, chat } => {
                json!(call.run_on_chat(chat, |chat, model, it| chat.count_tokens(model, it))?)
            }
            Self::SaveChat { call, chat, path } => {
                json!(call.run_on_chat(chat, |chat, model, it| chat.save(model, it, path))?)
            }
            Self::NewCancel => handles::insert(Cancel::default()).into(),
            Self::Cancel { cancel } => with(cancel, |cancel: &mut Cancel| {
                cancel.cancel();
                Ok(Value::Null)
            })?,
            Self::Free { handle } => {
                handles::free(handle);
                Value::Null
            }
        })
    }
}

impl Loading {
    fn checked(self, path: &Path) -> Result<LoadOptions, Failure> {
        let mut options = LoadOptions::default();
        let performance = self.performance.map(|name| name.parse()).transpose();
        options.performance =
            performance.map_err(|problem: String| Failure::new(Kind::Option, problem))?;
        (options.tokenizer, options.threads) = (self.tokenizer, self.threads);
        options.qnn_sdk = self.qnn_sdk;
        // An app has no child process, and damaged bytes can crash Qualcomm's library.
        if self.verify != Some(false)
            && let Ok(program) = Program::open(path)
            && let Checksums::Damaged(_) = program.verify_checksums()
        {
            let message = format!("{} is damaged; download it again", path.display());
            return Err(Failure::new(Kind::File, message));
        }
        Ok(options)
    }
}

fn load(path: &Path, options: Loading) -> Result<Value, Failure> {
    let model = Model::load(path, &options.checked(path)?).map_err(Failure::of_loading)?;
    let findings: Vec<_> = model.findings().iter().map(ToString::to_string).collect();
    Ok(json!({
        "backend": model.backend(),
        "context": model.context_len(),
        "findings": findings,
        "handle": handles::insert(model),
    }))
}
