package dev.ptero

import kotlinx.coroutines.flow.Flow
import java.io.File

/**
 * The turns of a conversation with a [Model], which can hold several.
 *
 * When the context fills, the oldest turns leave the prompt and the system prompt stays.
 * A cancelled answer is remembered as far as it got.
 * After a [PteroException], the conversation is as it was.
 */
public class Conversation internal constructor(
    private val model: Model,
    private val handle: Long,
) : AutoCloseable {
    /** Every message, even of dropped turns. Reading this never blocks; a turn appears when its answer has ended. */
    @Volatile
    public var messages: List<Message> = readMessages(emptyList())
        private set

    /** The newest answer. After a flow, this has its tool calls and its counts. */
    @Volatile
    public var lastAnswer: Answer? = null
        private set

    /** Answers [text], and blocks until it has. */
    @JvmOverloads
    public fun send(
        text: String,
        options: GenerationOptions = GenerationOptions(),
        listener: TokenListener? = null,
    ): Answer = send(text, emptyList(), options, listener)

    /** Answers [text] about [pictures]. Later questions can refer to them, and do not encode them again. */
    @JvmOverloads
    public fun send(
        text: String,
        pictures: List<Picture>,
        options: GenerationOptions = GenerationOptions(),
        listener: TokenListener? = null,
    ): Answer = answer(text, pictures, options, Cancellation(), listener)

    /** Answers [text] each time the flow is collected, off the collector's thread. Cancelling the collector stops the answer. */
    @JvmOverloads
    public fun stream(
        text: String,
        options: GenerationOptions = GenerationOptions(),
    ): Flow<Token> = stream(text, emptyList(), options)

    /** The same about [pictures]. */
    @JvmOverloads
    public fun stream(
        text: String,
        pictures: List<Picture>,
        options: GenerationOptions = GenerationOptions(),
    ): Flow<Token> = tokenFlow { cancellation, listener -> answer(text, pictures, options, cancellation, listener) }

    /** Answers the messages as they stand, as after a tool's result. */
    @JvmOverloads
    public fun reply(
        options: GenerationOptions = GenerationOptions(),
        listener: TokenListener? = null,
    ): Answer = answer(null, emptyList(), options, Cancellation(), listener)

    /** Like [reply], as a flow like [stream]'s. */
    @JvmOverloads
    public fun streamReply(options: GenerationOptions = GenerationOptions()): Flow<Token> =
        tokenFlow { cancellation, listener -> answer(null, emptyList(), options, cancellation, listener) }

    /** Adds a message without answering it. */
    public fun add(message: Message): Unit =
        model.exclusively {
            Picture.lend(message.pictures) { Native.call("push", "chat" to handle, "messages" to listOf(message.json), "pictures" to it) }
            messages = readMessages(messages)
        }

    /** Forgets every turn, and keeps the system prompt. */
    public fun reset(): Unit =
        model.exclusively {
            Native.call("reset_chat", "chat" to handle)
            messages = readMessages(emptyList())
        }

    /** How many tokens of the context the conversation takes, with the tools of [options]. */
    @JvmOverloads
    public fun countTokens(options: GenerationOptions = GenerationOptions()): Int =
        (model.run(this, options) { Native.call("count_chat", "call" to it, "chat" to handle) } as Long).toInt()

    /** Writes the messages and their cache, whole or not at all. Give the [options] of later answers, as tools are part of the prompt. */
    @JvmOverloads
    public fun save(
        file: File,
        options: GenerationOptions = GenerationOptions(),
    ) {
        model.run(this, options) { Native.call("save_chat", "call" to it, "chat" to handle, "path" to file.path) }
    }

    /** Stops this conversation's answer, from any thread. It ends with [Stop.CANCELLED]. */
    public fun cancel(): Unit = model.cancel(this)

    /** Cancels, and frees the messages. Closing the model does so too. */
    override fun close() {
        model.release(handle)
        cancel()
    }

    private fun answer(
        text: String?,
        pictures: List<Picture>,
        options: GenerationOptions,
        cancellation: Cancellation,
        listener: TokenListener?,
    ) = model.run(this, options.set("prompt", text), cancellation) { call ->
        try {
            val reply =
                Picture.lend(pictures) {
                    Native.call("reply", "call" to call + ("pictures" to it), "chat" to handle, listener = listener)
                }
            val answer = Answer(reply as Json)
            lastAnswer = answer
            answer
        } finally {
            try {
                messages = readMessages(messages.dropLast(1))
            } catch (_: ClosedException) {
                // Closing cancelled the answer, which is still the caller's to have.
            }
        }
    }

    /** Only the last message can change, so the [known] ones and their pictures are not copied again. */
    private fun readMessages(known: List<Message>): List<Message> {
        val newer = (Native.call("messages", "chat" to handle, "first" to known.size) as List<*>).map { it as Json }
        return known +
            newer.map { entry ->
                Message(entry["message"] as Json, entry.list("pictures").map { Picture.fromBytes(Native.takeBytes(it as Long)) })
            }
    }
}
