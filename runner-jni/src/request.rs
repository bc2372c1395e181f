//! What Kotlin can ask for.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use ptero_runner_llama::{
    self as runner, Cancel, Chat, Error, ErrorKind, Generation, LoadOptions, Model, Prompt, Token,
    selftest,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::failure::Failure;
use crate::handles::{self, Handle, with};
use crate::pictures::{self, Picture};
use crate::{delivery, device, embedder, module};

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
        packaged: Option<String>,
    },
    Choose {
        catalog: String,
        chip: Option<String>,
        qnn_sdk: Option<PathBuf>,
        packaged: Option<String>,
    },
    HasProbe {
        path: PathBuf,
    },
    LibraryPath,
    UseDspFolder {
        folder: PathBuf,
    },
    Load {
        path: PathBuf,
        options: Map<String, Value>,
    },
    Selftest {
        path: PathBuf,
        options: Map<String, Value>,
    },
    LoadModule {
        path: PathBuf,
        options: Map<String, Value>,
    },
    CallModule {
        module: Handle,
        method: Option<String>,
        inputs: Vec<module::Tensor>,
    },
    LoadEmbedder {
        path: PathBuf,
        options: Map<String, Value>,
    },
    Embed {
        call: embedder::Call,
    },
    Rerank {
        call: embedder::Call,
    },
    CountText {
        model: Handle,
        text: String,
    },
    Complete {
        call: Call,
    },
    NewChat {
        messages: Value,
        pictures: Vec<Picture>,
    },
    RestoreChat {
        model: Handle,
        path: PathBuf,
    },
    Messages {
        chat: Handle,
        /// Kotlin has those before this one.
        first: usize,
    },
    ResetChat {
        chat: Handle,
    },
    Push {
        chat: Handle,
        messages: Value,
        pictures: Vec<Picture>,
    },
    Reply {
        call: Call,
        chat: Handle,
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

/// A use of a model, with the request for it.
#[derive(Deserialize)]
pub struct Call {
    model: Handle,
    request: Map<String, Value>,
    #[serde(default)]
    pictures: Vec<Picture>,
    cancel: Handle,
}

impl Call {
    fn run<R>(
        self,
        work: impl FnOnce(&runner::Request, &mut Model) -> Result<R, Failure>,
    ) -> Result<R, Failure> {
        let cancel = with(self.cancel, |cancel: &mut Cancel| Ok(cancel.clone()))?;
        with(self.model, |model: &mut Model| {
            let mut request = runner::Request::from_json(model, self.request)?;
            request.add_pictures(pictures::read(&self.pictures)?)?;
            request.generation.cancel = cancel;
            work(&request, model)
        })
    }

    fn run_on_chat<R>(
        self,
        chat: Handle,
        work: impl FnOnce(&runner::Request, &mut Model, &mut Chat) -> Result<R, Error>,
    ) -> Result<R, Failure> {
        self.run(|request, model| with(chat, |chat| Ok(work(request, model, chat)?)))
    }
}

impl Request {
    pub fn serve(
        self,
        on_token: &mut dyn FnMut(Token) -> ControlFlow<()>,
    ) -> Result<Value, Failure> {
        Ok(match self {
            Self::ParseJson { text } => serde_json::from_str(&text).map_err(|error| {
                Failure::new(ErrorKind::Schema, format!("this is not JSON: {error}"))
            })?,
            Self::PrintJson { value } => value.to_string().into(),
            Self::Chip { name } => device::chip(name.as_deref())?,
            Self::Fit {
                device,
                soc,
                sdk_version,
                packaged,
            } => device::fit(&device, &soc, sdk_version.as_deref(), packaged.as_deref())?,
            Self::Choose {
                catalog,
                chip,
                qnn_sdk,
                packaged,
            } => delivery::choose(
                &catalog,
                chip.as_deref(),
                qnn_sdk.as_deref(),
                packaged.as_deref(),
            )?,
            Self::HasProbe { path } => delivery::has_probe(&path)?.into(),
            Self::LibraryPath => json!(device::library_path()),
            Self::UseDspFolder { folder } => json!(device::use_dsp_folder(&folder)),
            Self::Load { path, options } => load(&path, &load_options(&options)?)?,
            Self::Selftest { path, options } => json!(selftest(&path, &load_options(&options)?)?),
            Self::LoadModule { path, options } => module::load(&path, &load_options(&options)?)?,
            Self::CallModule {
                module,
                method,
                inputs,
            } => module::call(module, method, &inputs)?,
            Self::LoadEmbedder { path, options } => {
                embedder::load(&path, &load_options(&options)?)?
            }
            Self::Embed { call } => call.embed()?,
            Self::Rerank { call } => call.rerank()?,
            Self::CountText { model, text } => with(model, |model: &mut Model| {
                Ok(model
                    .count_tokens(Prompt::Raw(&text), &Generation::default())?
                    .into())
            })?,
            Self::Complete { call } => {
                call.run(|request, model| Ok(request.answer(model, on_token)?.to_json()))?
            }
            Self::NewChat { messages, pictures } => {
                let messages = pictures::read_messages(&messages, &pictures)?;
                handles::insert(Chat::from_messages(messages)).into()
            }
            Self::RestoreChat { model, path } => {
                handles::insert(with(model, |model| Ok(Chat::restore(model, path)?))?).into()
            }
            Self::Messages { chat, first } => with(chat, |chat: &mut Chat| {
                let messages = chat.messages().iter().skip(first);
                Ok(messages.map(pictures::write_message).collect())
            })?,
            Self::ResetChat { chat } => with(chat, |chat: &mut Chat| {
                chat.reset();
                Ok(Value::Null)
            })?,
            Self::Push {
                chat,
                messages,
                pictures,
            } => with(chat, |chat: &mut Chat| {
                for message in pictures::read_messages(&messages, &pictures)? {
                    chat.push(message);
                }
                Ok(Value::Null)
            })?,
            Self::Reply { call, chat } => call.run_on_chat(chat, |request, model, chat| {
                Ok(request.reply(model, chat, on_token)?.to_json())
            })?,
            Self::CountChat { call, chat } => call.run_on_chat(chat, |request, model, chat| {
                Ok(request.count_tokens(model, Some(chat))?.into())
            })?,
            Self::SaveChat { call, chat, path } => {
                call.run_on_chat(chat, |request, model, chat| {
                    chat.save(model, &request.generation, path)?;
                    Ok(Value::Null)
                })?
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

fn load_options(given: &Map<String, Value>) -> Result<LoadOptions, Error> {
    let mut options = LoadOptions::default();
    options.update(given)?;
    Ok(options)
}

fn load(path: &Path, options: &LoadOptions) -> Result<Value, Failure> {
    let model = Model::load(path, options)?;
    let findings: Vec<_> = model.findings().iter().map(ToString::to_string).collect();
    Ok(json!({
        "backend": model.backend(),
        "context": model.context_len(),
        "takes_pictures": model.takes_pictures(),
        "findings": findings,
        "handle": handles::insert(model),
    }))
}
