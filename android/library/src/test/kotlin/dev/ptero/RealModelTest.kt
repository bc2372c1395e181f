package dev.ptero

import dev.ptero.sample.ChatSession
import kotlinx.coroutines.cancelChildren
import kotlinx.coroutines.flow.first
import kotlinx.coroutines.flow.take
import kotlinx.coroutines.flow.toList
import kotlinx.coroutines.runBlocking
import org.junit.Assert.assertEquals
import org.junit.Assert.assertFalse
import org.junit.Assert.assertNotEquals
import org.junit.Assert.assertThrows
import org.junit.Assert.assertTrue
import org.junit.Test
import java.io.File

/** With the twin of SmolLM2-135M-Instruct as `smol.cpu.pte` in the working folder. */
class RealModelTest {
    companion object {
        const val QUESTION = "What is the capital of France?"
        val file = File("smol.cpu.pte")
        val model by lazy { Model.load(file) }
        val greedy = GenerationOptions().temperature(0.0).maxTokens(16)
    }

    @Test
    fun aFlowGivesTheAnswerTokenByToken() {
        val chat = model.conversation()
        val tokens = runBlocking { chat.stream(QUESTION, greedy).toList() }
        val answer = chat.lastAnswer!!
        assertTrue(answer.text, "Paris" in answer.text)
        assertEquals(answer.text, tokens.joinToString(""))
        assertEquals(answer.tokenIds, tokens.map { it.id })
        assertEquals(listOf(Message.user(QUESTION), Message.assistant(answer.text)), chat.messages)
        assertTrue(chat.countTokens() > answer.promptTokens)
        assertTrue(chat.send("And of Italy?", greedy.maxTokens(1)).reusedTokens >= answer.promptTokens)
        chat.reset()
        assertEquals(emptyList<Message>(), chat.messages)
    }

    @Test
    fun cancellingTheCollectorStopsTheAnswer() {
        val chat = model.conversation()
        val endless = greedy.maxTokens(200).set("ignore_eos", true)
        val tokens = runBlocking { chat.stream(QUESTION, endless).take(3).toList() }
        assertEquals(Stop.CANCELLED, chat.lastAnswer!!.stop)
        assertTrue(
            chat.messages
                .last()
                .text
                .startsWith(tokens.joinToString("")),
        )
        assertEquals(Stop.MAX_NEW_TOKENS, chat.send("Go on.", endless.maxTokens(2)).stop)
    }

    @Test
    fun aRestoredStateAnswersAlikeWithoutReadingItsPromptAgain() {
        val chat = model.conversation("You answer in one word.")
        val state = File("chat.state")
        chat.save(state)
        val saved = chat.countTokens()
        val expected = chat.send(QUESTION, greedy.maxTokens(4))
        model.complete("Something else", greedy.maxTokens(1))

        val restored = model.restoreConversation(state)
        assertEquals(listOf(Message.system("You answer in one word.")), restored.messages)
        val answer = restored.send(QUESTION, greedy.maxTokens(4))
        assertEquals(expected.tokenIds, answer.tokenIds)
        assertTrue("${answer.reusedTokens} of $saved", saved > 5 && answer.reusedTokens >= saved)

        state.writeBytes(state.readBytes().copyOf(100))
        assertThrows(SavedStateException::class.java) { model.restoreConversation(state) }
    }

    @Test
    fun anAnswerFitsItsSchema() {
        val schema = """{"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}},
            "required": ["city", "large"], "additionalProperties": false}"""
        val answer = model.conversation().send(QUESTION, greedy.maxTokens(40).jsonSchema(schema))
        val shape = Regex("""\{\s*"city"\s*:\s*"(Paris|Rome)"\s*,\s*"large"\s*:\s*(true|false)\s*}""")
        assertTrue(answer.text, shape.matches(answer.text))
        assertThrows(SchemaException::class.java) { greedy.jsonSchema("{") }
        assertThrows(SchemaException::class.java) { model.complete("Hi", greedy.regex("(")) }
    }

    @Test
    fun aToolIsCalledAndItsResultIsAnswered() {
        val schema = """{"type": "object", "properties": {"city": {"enum": ["Paris"]}},
            "required": ["city"], "additionalProperties": false}"""
        val weather = Tool("weather", "Today's weather", schema)
        val options = greedy.maxTokens(60).tools(weather).set("parallel_tool_calls", false)
        val chat = model.conversation()
        val call = chat.send("Is it raining in Paris?", options.toolChoice(weather)).toolCalls.single()
        assertEquals("weather" to mapOf("city" to "Paris"), call.name to call.arguments)
        assertEquals("""{"city":"Paris"}""", call.argumentsJson)
        chat.add(Message.toolResult(call, "Sunny"))
        chat.reply(options.toolChoice(ToolChoice.NONE).maxTokens(2))
        assertEquals(listOf(Role.USER, Role.ASSISTANT, Role.TOOL, Role.ASSISTANT), chat.messages.map { it.role })
        assertEquals(chat.messages, model.conversation(chat.messages).messages)
    }

    @Test
    fun emojiSurviveInBothDirections() {
        val text = "é 你好 🦖👩‍👩‍👧"
        val pieces = mutableListOf<String>()
        val answer = model.complete("Hi", greedy.maxTokens(60).regex(text)) { pieces.add(it.text) }
        assertEquals(text to text, answer.text to pieces.joinToString(""))
        assertFalse(pieces.any { it.isNotEmpty() && it.last().isHighSurrogate() })
        // A zero and half of a pair, which JNI's own strings mangle.
        assertEquals("$text\u0000\uFFFD", model.conversation("$text\u0000\uD83E").messages[0].text)
    }

    @Test
    fun theSettingsReachTheSampler() {
        val wild =
            GenerationOptions()
                .temperature(5.0)
                .topK(50)
                .topP(0.99)
                .minP(0.0)
                .maxTokens(4)
        val penalized = wild.repetitionPenalty(1.1).presencePenalty(0.1).frequencyPenalty(0.1)
        val ids = { seed: Long -> model.complete("Once", penalized.seed(seed)).tokenIds }
        assertEquals(ids(-1), ids(-1))
        assertNotEquals(ids(-1), ids(2))

        val stopped = model.complete("1, 2, 3,", greedy.stop(" 6").logprobs(2))
        assertEquals(" 4, 5," to Stop.STOP_STRING, stopped.text to stopped.stop)
        val first = stopped.logprobs[0]
        assertEquals(first.id to first.logprob, first.alternatives.toList()[0])
        assertEquals(listOf(500), model.complete("Once", greedy.maxTokens(1).logitBias(mapOf(500 to 100.0))).tokenIds)
        assertEquals(2, model.countTokens("Hello world"))
    }

    @Test
    fun javaCanUseIt() {
        assertTrue("Paris" in JavaUse.ask(file, QUESTION))
    }

    @Test
    fun theSampleAppAnswers() =
        runBlocking {
            val server = CatalogServer().apply { publish(null, file.readBytes()) }
            val session = ChatSession(server.url, File("app"), this)
            assertTrue("twin" in session.state.first { it.canSend }.status)
            server.close()
            session.send(QUESTION)
            session.state.first { it.lines[1].isNotEmpty() }
            session.stop()
            assertEquals(QUESTION, session.state.first { it.canSend }.lines[0])
            coroutineContext.cancelChildren()
        }
}
