package dev.ptero.sample

import dev.ptero.Conversation
import dev.ptero.Message
import dev.ptero.Picture
import dev.ptero.RemoteModel
import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.Job
import kotlinx.coroutines.channels.Channel
import kotlinx.coroutines.flow.MutableStateFlow
import kotlinx.coroutines.flow.update
import kotlinx.coroutines.launch
import java.io.File

data class ChatState(
    val status: String = "",
    val lines: List<String> = emptyList(),
    val canSend: Boolean = false,
)

/** A conversation with the model of a catalog, which is closed with this. */
class ChatSession(
    catalogUrl: String,
    folder: File,
    scope: CoroutineScope,
) : AutoCloseable {
    val state = MutableStateFlow(ChatState())
    private val questions = Channel<Message>(Channel.UNLIMITED)

    @Volatile
    private var answering: Job? = null

    private val job =
        scope.launch(Dispatchers.IO) {
            showingFailure(::show) {
                RemoteModel(catalogUrl, folder).load { show(describe(it)) }.use { model ->
                    val conversation = model.conversation()
                    state.update { it.copy(status = model.backendReason, canSend = true) }
                    for (question in questions) {
                        answering = launch { showingFailure(::show) { answer(conversation, question) } }
                        answering?.join()
                        state.update { it.copy(canSend = true) }
                    }
                }
            }
        }

    /** [picture] is for a model that can see. */
    fun send(
        question: String,
        picture: Picture? = null,
    ) {
        state.update { it.copy(lines = it.lines + question + "", canSend = false) }
        questions.trySend(Message.user(question, listOfNotNull(picture)))
    }

    fun stop() {
        answering?.cancel()
    }

    override fun close() = job.cancel()

    private suspend fun answer(
        conversation: Conversation,
        question: Message,
    ) {
        conversation.add(question)
        conversation.streamReply().collect { token ->
            state.update { it.copy(lines = it.lines.dropLast(1) + (it.lines.last() + token.text)) }
        }
    }

    private fun show(status: String) = state.update { it.copy(status = status) }
}
