package dev.ptero.sample

import dev.ptero.Model
import dev.ptero.PteroException
import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.Job
import kotlinx.coroutines.channels.Channel
import kotlinx.coroutines.flow.MutableStateFlow
import kotlinx.coroutines.flow.update
import kotlinx.coroutines.launch
import java.io.File

data class Screen(
    val status: String = "Loading…",
    val lines: List<String> = emptyList(),
    val canSend: Boolean = false,
)

/** All of the app's use of ptero. The model is closed when [scope] ends. */
class ChatSession(
    file: File,
    scope: CoroutineScope,
) {
    val screen = MutableStateFlow(Screen())
    private val questions = Channel<String>(Channel.UNLIMITED)

    @Volatile
    private var answering: Job? = null

    init {
        scope.launch(Dispatchers.IO) {
            showingFailure {
                Model.loadNpuElseTwin(file).use { model ->
                    val conversation = model.conversation()
                    screen.update { it.copy(status = model.backendReason, canSend = true) }
                    for (question in questions) {
                        answering = launch { showingFailure { conversation.stream(question).collect { append(it.text) } } }
                        answering?.join()
                        screen.update { it.copy(canSend = true) }
                    }
                }
            }
        }
    }

    fun send(question: String) {
        screen.update { it.copy(lines = it.lines + question + "", canSend = false) }
        questions.trySend(question)
    }

    fun stop() {
        answering?.cancel()
    }

    private fun append(text: String) = screen.update { it.copy(lines = it.lines.dropLast(1) + (it.lines.last() + text)) }

    private inline fun showingFailure(work: () -> Unit) =
        try {
            work()
        } catch (failure: PteroException) {
            screen.update { it.copy(status = failure.message.orEmpty()) }
        }
}
