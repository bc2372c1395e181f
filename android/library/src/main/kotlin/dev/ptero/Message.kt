package dev.ptero

/** Who speaks. */
public enum class Role { SYSTEM, USER, ASSISTANT, TOOL }

/** A part of a conversation. */
public class Message internal constructor(
    internal val json: Json,
) {
    public val role: Role = Role.valueOf(json.text("role").uppercase())
    public val text: String = json.text("content")
    public val toolCalls: List<ToolCall> = json.list("tool_calls").map { ToolCall.of(it as Json) }

    override fun equals(other: Any?): Boolean = other is Message && other.json == json

    override fun hashCode(): Int = json.hashCode()

    override fun toString(): String = "$role: $text"

    public companion object {
        @JvmStatic
        public fun system(text: String): Message = Message(mapOf("role" to "system", "content" to text))

        @JvmStatic
        public fun user(text: String): Message = Message(mapOf("role" to "user", "content" to text))

        @JvmStatic
        @JvmOverloads
        public fun assistant(
            text: String,
            toolCalls: List<ToolCall> = emptyList(),
        ): Message {
            val calls = if (toolCalls.isEmpty()) emptyMap() else mapOf("tool_calls" to toolCalls.map { it.json })
            return Message(mapOf("role" to "assistant", "content" to text) + calls)
        }

        /** What came of running [call]. */
        @JvmStatic
        public fun toolResult(
            call: ToolCall,
            text: String,
        ): Message = Message(mapOf("role" to "tool", "content" to text, "tool_call_id" to call.id, "name" to call.name))
    }
}
